#include "worker/step/stage_io.h"

static size_t row_bytes(const gl_cell *cell) {
    return cell->model->info.stream_width * sizeof(float);
}

gl_relay gl_load_relay(gl_loader *loader, const gl_cell *cell, gl_links *links) {
    gl_relay relay = {.cell = cell, .links = links};
    if (!cell->plan.head && cell->device->kind != GL_DEVICE_CUDA)
        relay.outgoing = gl_load_buffer(loader, cell->plan.rows, row_bytes(cell));
    return relay;
}

void gl_relay_receive(gl_relay *relay, float *x, uint32_t rows) {
    const gl_cell *cell = relay->cell;
    gl_links *links = relay->links;
    if (relay->sending_x)
        links->join(links, GL_TO_STAGE, GL_STREAM_MAIN);
    if (cell->plan.embedding)
        return;
    gl_transfer transfer = {cell->rank - cell->plan.lanes, false, x, rows * row_bytes(cell)};
    links->start(links, GL_FROM_STAGE, GL_STREAM_MAIN, &transfer, 1);
    links->join(links, GL_FROM_STAGE, GL_STREAM_MAIN);
}

void gl_relay_send(gl_relay *relay, float *x, uint32_t rows) {
    const gl_cell *cell = relay->cell;
    gl_links *links = relay->links;
    gl_transfer transfer = {cell->rank + cell->plan.lanes, true, x, rows * row_bytes(cell)};
    if (relay->outgoing)
        links->join(links, GL_TO_STAGE, GL_STREAM_MAIN);
    relay->sending_x = !relay->outgoing || rows > cell->plan.rows;
    if (!relay->sending_x) {
        cell->device->copy(cell->device, GL_STREAM_MAIN, relay->outgoing, x, transfer.bytes);
        transfer.data = relay->outgoing;
    }
    links->start(links, GL_TO_STAGE, GL_STREAM_MAIN, &transfer, 1);
}
