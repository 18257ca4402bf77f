#include "coordinator/audio/decoder/link.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* Both directions loop, because a call moves less than it was asked to if the process is stopped
 * and continued. */
void gl_link_receive(void *out, size_t size) {
    for (ssize_t got; size > 0; out = (char *)out + got, size -= (size_t)got)
        if ((got = recv(STDIN_FILENO, out, size, MSG_WAITALL)) <= 0)
            _exit(EXIT_SUCCESS);
}

static void send_all(const void *bytes, size_t size) {
    for (ssize_t sent; size > 0; bytes = (const char *)bytes + sent, size -= (size_t)sent)
        if ((sent = send(STDIN_FILENO, bytes, size, MSG_NOSIGNAL)) <= 0)
            _exit(EXIT_SUCCESS);
}

void gl_link_send(gl_decoder_message message, const void *bytes, size_t size) {
    send_all(&message, sizeof message);
    send_all(bytes, size);
}

void gl_link_fetch(uint64_t offset, void *out, uint32_t count) {
    gl_link_send((gl_decoder_message){GL_DECODER_WANTS_BYTES, count, offset}, NULL, 0);
    gl_link_receive(out, count);
}
