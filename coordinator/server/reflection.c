#include "coordinator/server/reflection.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "proto/outline.pb-c.h"
#include "proto/reflection.pb-c.h"

typedef Grpc__Reflection__V1__ServerReflectionRequest reflection_request;
typedef Grpc__Reflection__V1__ServerReflectionResponse reflection_response;
typedef Gramline__Outline__Definition definition;
#define ASKS(kind) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##kind
#define GIVES(kind) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##kind

/* The build makes these from the public .proto files. */
extern const unsigned char gl_descriptor_set[];
extern const size_t gl_descriptor_set_size;

enum { MAX_FILES = 16, MAX_SERVICES = 16 };

typedef struct {
    Gramline__Outline__FileSet *packed;
    Gramline__Outline__File *files[MAX_FILES];
    size_t count;
} catalogue;

/* Returns what follows "scope." in `symbol`. That is "" if the symbol is the scope itself, and NULL
 * if it lies outside the scope. */
static const char *within(const char *symbol, const char *scope) {
    size_t length = strlen(scope);
    if (!symbol || strncmp(symbol, scope, length) != 0)
        return NULL;
    return symbol[length] == '.' ? symbol + length + 1 : symbol[length] ? NULL : "";
}

static bool has_member(Gramline__Outline__Member *const *members, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(members[i]->name, name) == 0)
            return true;
    return false;
}

static bool defines(definition *const *items, size_t count, const char *symbol) {
    for (size_t i = 0; i < count; i++) {
        const char *rest = within(symbol, items[i]->name);
        if (rest && (!*rest || has_member(items[i]->members, items[i]->n_members, rest) ||
                     defines(items[i]->nested_messages, items[i]->n_nested_messages, rest) ||
                     defines(items[i]->nested_enums, items[i]->n_nested_enums, rest)))
            return true;
    }
    return false;
}

static ProtobufCBinaryData *find_file(const catalogue *all, const char *name, bool is_symbol) {
    for (size_t i = 0; i < all->count; i++) {
        const Gramline__Outline__File *file = all->files[i];
        const char *symbol = within(name, file->package);
        if (is_symbol ? defines(file->messages, file->n_messages, symbol) ||
                            defines(file->enums, file->n_enums, symbol) ||
                            defines(file->services, file->n_services, symbol)
                      : strcmp(name, file->name) == 0)
            return &all->packed->files[i];
    }
    return NULL;
}

static gl_status send_not_found(gl_rpc_call *call, reflection_response reply, gl_error *err) {
    Grpc__Reflection__V1__ErrorResponse error = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;
    error.error_code = GL_NOT_FOUND;
    error.error_message = "there is no such file, symbol or extension";
    reply.message_response_case = GIVES(ERROR_RESPONSE);
    reply.error_response = &error;
    return gl_rpc_write(call, &reply.base, err);
}

static gl_status send_file(gl_rpc_call *call, reflection_response reply, ProtobufCBinaryData *file,
                           gl_error *err) {
    if (!file)
        return send_not_found(call, reply, err);
    Grpc__Reflection__V1__FileDescriptorResponse files =
        GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;
    files.n_file_descriptor_proto = 1;
    files.file_descriptor_proto = file;
    reply.message_response_case = GIVES(FILE_DESCRIPTOR_RESPONSE);
    reply.file_descriptor_response = &files;
    return gl_rpc_write(call, &reply.base, err);
}

static gl_status send_no_extensions(gl_rpc_call *call, reflection_response reply,
                                    const catalogue *all, char *type, gl_error *err) {
    if (!find_file(all, type, true))
        return send_not_found(call, reply, err);
    Grpc__Reflection__V1__ExtensionNumberResponse none =
        GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;
    none.base_type_name = type;
    reply.message_response_case = GIVES(ALL_EXTENSION_NUMBERS_RESPONSE);
    reply.all_extension_numbers_response = &none;
    return gl_rpc_write(call, &reply.base, err);
}

static gl_status send_services(gl_rpc_call *call, reflection_response reply, const catalogue *all,
                               gl_error *err) {
    Grpc__Reflection__V1__ServiceResponse services[MAX_SERVICES], *rows[MAX_SERVICES];
    size_t count = 0;
    for (size_t i = 0; i < all->count; i++)
        for (size_t j = 0; j < all->files[i]->n_services; j++, count++) {
            assert(count < MAX_SERVICES);
            rows[count] = &services[count];
            grpc__reflection__v1__service_response__init(rows[count]);
            rows[count]->name =
                gl_format("%s.%s", all->files[i]->package, all->files[i]->services[j]->name);
        }
    Grpc__Reflection__V1__ListServiceResponse list =
        GRPC__REFLECTION__V1__LIST_SERVICE_RESPONSE__INIT;
    list.n_service = count;
    list.service = rows;
    reply.message_response_case = GIVES(LIST_SERVICES_RESPONSE);
    reply.list_services_response = &list;
    gl_status status = gl_rpc_write(call, &reply.base, err);
    for (size_t i = 0; i < count; i++)
        free(services[i].name);
    return status;
}

static gl_status send_answer(gl_rpc_call *call, const catalogue *all, reflection_request *asked,
                             gl_error *err) {
    reflection_response reply = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    reply.valid_host = asked->host;
    reply.original_request = asked;
    switch (asked->message_request_case) {
    case ASKS(LIST_SERVICES):
        return send_services(call, reply, all, err);
    case ASKS(FILE_BY_FILENAME):
        return send_file(call, reply, find_file(all, asked->file_by_filename, false), err);
    case ASKS(FILE_CONTAINING_SYMBOL):
        return send_file(call, reply, find_file(all, asked->file_containing_symbol, true), err);
    case ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE):
        return send_no_extensions(call, reply, all, asked->all_extension_numbers_of_type, err);
    default:
        return send_not_found(call, reply, err);
    }
}

static gl_status answer_requests(gl_rpc_call *call, const catalogue *all, gl_error *err) {
    for (;;) {
        void *asked;
        gl_rpc_set_idle(call, true);
        GL_TRY(gl_rpc_read(call, &grpc__reflection__v1__server_reflection_request__descriptor,
                           &asked, err));
        if (!asked)
            return GL_OK;
        gl_status status = send_answer(call, all, asked, err);
        gl_message_free(asked);
        GL_TRY(status);
    }
}

static catalogue everything;

static void unpack_catalogue(void) {
    catalogue *all = &everything;
    all->packed =
        gramline__outline__file_set__unpack(NULL, gl_descriptor_set_size, gl_descriptor_set);
    assert(all->packed && all->packed->n_files <= MAX_FILES);
    all->count = all->packed->n_files;
    for (size_t i = 0; i < all->count; i++) {
        all->files[i] = gramline__outline__file__unpack(NULL, all->packed->files[i].len,
                                                        all->packed->files[i].data);
        assert(all->files[i]);
    }
}

static gl_status reflect(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    (void)inference;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, unpack_catalogue);
    return answer_requests(call, &everything, err);
}

static const gl_method methods[] = {{"ServerReflectionInfo", reflect, .when_not_ready = true}, {0}};

const gl_service gl_reflection_service = {"grpc.reflection.v1.ServerReflection", methods};
const gl_service gl_alpha_reflection_service = {"grpc.reflection.v1alpha.ServerReflection",
                                                methods};
