#include "base/host/build.h"

#include <link.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

enum { MOST_HASH_BYTES = 20 };

typedef struct {
    const char *library;
    gl_build_id id;
} search;

static void append_hash(gl_build_id *id, const unsigned char *hash, size_t bytes) {
    for (size_t i = 0; i < GL_MIN(bytes, MOST_HASH_BYTES); i++) {
        size_t used = strlen(id->text);
        snprintf(id->text + used, sizeof id->text - used, "%s%02x", i ? "" : "+", hash[i]);
    }
}

static void read_notes(gl_build_id *id, const unsigned char *notes, size_t bytes, size_t align) {
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= bytes;) {
        ElfW(Nhdr) note;
        memcpy(&note, notes + at, sizeof note);
        size_t body = GL_ROUND_UP(at + sizeof note + note.n_namesz, align);
        if (note.n_type == NT_GNU_BUILD_ID && note.n_namesz == sizeof ELF_NOTE_GNU)
            append_hash(id, notes + body, note.n_descsz);
        at = GL_ROUND_UP(body + note.n_descsz, align);
    }
}

/* The loader lists the program before its libraries, so the first file serves for NULL. */
static int visit_file(struct dl_phdr_info *file, size_t size, void *context) {
    (void)size;
    search *wanted = context;
    if (wanted->library && !strstr(file->dlpi_name, wanted->library))
        return 0;
    for (const ElfW(Phdr) *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++)
        if (part->p_type == PT_NOTE)
            read_notes(&wanted->id, (const unsigned char *)(file->dlpi_addr + part->p_vaddr),
                       part->p_memsz, GL_MAX(part->p_align, 4));
    return 1;
}

gl_build_id gl_find_build_id(const char *library) {
    search wanted = {library, {GL_VERSION}};
    dl_iterate_phdr(visit_file, &wanted);
    return wanted.id;
}
