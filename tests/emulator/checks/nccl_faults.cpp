// The two ranks are threads, each with a device of its own.
#include <atomic>
#include <cublas_v2.h>
#include <functional>
#include <nccl.h>
#include <thread>
#include <unistd.h>

#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/checks/faults.h"

namespace {

struct Rank : Bench {
    int rank;
    ncclComm_t comm = nullptr;

    Rank(const ncclUniqueId &id, int own) : rank(own) {
        must(ncclCommInitRank(&comm, 2, id, rank));
    }

    void send(size_t count = value_count) {
        must(ncclSend(in, count, ncclFloat, 1 - rank, comm, stream));
    }

    void receive() { must(ncclRecv(out, value_count, ncclFloat, 1 - rank, comm, stream)); }

    void exchange() {
        must(ncclGroupStart());
        send();
        receive();
        must(ncclGroupEnd());
    }

    // Opens the connections both ways, and spoils what that has received.
    void greet() {
        exchange();
        must(cudaMemsetAsync(out, 0, value_bytes, stream));
        finish();
    }

    void check() const {
        ncclResult_t state = ncclSuccess;
        must(ncclCommGetAsyncError(comm, &state));
        must(state);
    }

    void finish() {
        while (cudaStreamQuery(stream) == cudaErrorNotReady)
            check();
    }
};

bool on_two_ranks(const std::function<bool(Rank &)> &body, int second_device = 1) {
    ncclUniqueId id;
    must(ncclGetUniqueId(&id));
    bool right[2] = {};
    auto run = [&](int rank) {
        must(cudaSetDevice(rank * second_device));
        Rank self(id, rank);
        right[rank] = body(self);
        must(ncclCommAbort(self.comm));
    };
    std::thread second(run, 1);
    run(0);
    second.join();
    return right[0] && right[1];
}

bool exchanges(Rank &self) {
    self.exchange();
    return self.gives_input();
}

bool shares_a_gpu(bool planted) {
    return on_two_ranks(exchanges, planted ? 0 : 1);
}

bool takes_turns(bool greets, bool both_send_first, size_t sent = value_count) {
    return on_two_ranks([=](Rank &self) {
        if (greets)
            self.greet();
        bool sends_first = self.rank == 0 || both_send_first;
        if (sends_first)
            self.send(sent);
        self.receive();
        if (!sends_first)
            self.send();
        self.finish();
        return self.gives_input();
    });
}

bool loses_a_peer(bool planted) {
    return on_two_ranks([=](Rank &self) {
        self.greet();
        if (planted && self.rank == 1)
            return true;
        self.exchange();
        self.finish();
        return self.gives_input();
    });
}

// Rank 0 never waits for its send, yet it leaves; until then, rank 1 is told "not ready".
bool reads_before_arrival(bool planted) {
    std::atomic<int> stage = 0;
    return on_two_ranks([&](Rank &self) {
        self.greet();
        if (self.rank == 0) {
            while (stage < 1)
                std::this_thread::yield();
            self.send();
            while (stage < 2)
                std::this_thread::yield();
            return true;
        }
        Bench other;
        self.receive();
        bool waiting = cudaStreamQuery(self.stream) == cudaErrorNotReady;
        stage = 1;
        if (!planted)
            self.finish();
        other.out = self.out;
        bool right = other.gives_input();
        stage = 2;
        return waiting && right;
    });
}

cudaGraphExec_t launch_exchanges(Rank &self, int count) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t exec = nullptr;
    must(cudaStreamBeginCapture(self.stream, cudaStreamCaptureModeThreadLocal));
    self.exchange();
    must(cudaStreamEndCapture(self.stream, &graph));
    must(cudaGraphInstantiate(&exec, graph, 0));
    must(cudaGraphDestroy(graph));
    for (int launch = 0; launch < count; launch++)
        must(cudaGraphLaunch(exec, self.stream));
    return exec;
}

bool keeps_a_graph(bool planted) {
    return on_two_ranks([=](Rank &self) {
        cudaGraphExec_t exec = launch_exchanges(self, 2);
        if (!planted)
            must(cudaGraphExecDestroy(exec));
        return self.gives_input();
    });
}

// Each rank exchanges on two communicators, which have a stream each.
bool uses_two_communicators(bool orders_launches, bool same_order) {
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", orders_launches ? "1" : "0", 1);
    ncclUniqueId id;
    must(ncclGetUniqueId(&id));
    std::atomic<bool> first_has_begun = false;
    return on_two_ranks([&](Rank &self) {
        Rank second(id, self.rank);
        self.greet();
        second.greet();
        while (self.rank == 1 && !first_has_begun)
            usleep(1000);
        bool swapped = self.rank == 1 && !same_order;
        (swapped ? second : self).exchange();
        (swapped ? self : second).exchange();
        for (Rank *each : {&second, &self})
            while (cudaStreamQuery(each->stream) == cudaErrorNotReady) {
                first_has_begun = true;
                self.check();
                second.check();
            }
        return self.gives_input() && second.gives_input();
    });
}

bool captures_at_both_ends(bool planted) {
    return on_two_ranks([=](Rank &self) {
        self.greet();
        if (planted && self.rank == 1)
            self.exchange();
        else
            must(cudaGraphExecDestroy(launch_exchanges(self, 1)));
        self.finish();
        return self.gives_input();
    });
}

struct Nothing {
    float *unused;
};

void idle_kernel(Nothing) {
    await_inputs();
}

struct Waiting {
    bool starts_next_first;
};

void waiting_kernel(Waiting args) {
    await_inputs();
    if (args.starts_next_first)
        start_next_kernel();
    emu::pause_for_peer();
}

bool waits_in_a_kernel(bool starts_next_first, unsigned blocks) {
    Bench bench;
    must(launch_kernel(waiting_kernel, {blocks, 32, 0, bench.stream, false},
                       Waiting{starts_next_first}));
    copy(bench.out, bench.in, bench.stream);
    return bench.gives_input();
}

void launch_idle_kernel(Rank &self) {
    must(launch_kernel(idle_kernel, {1, 32, 0, self.stream, false}, Nothing{}));
}

void multiply(Rank &self) {
    static thread_local cublasHandle_t handle;
    if (!handle)
        must(cublasCreate(&handle));
    must(cublasSetStream(handle, self.stream));
    float one = 1, zero = 0;
    must(cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 1, &one, self.in, CUDA_R_32F, 1,
                      self.in, CUDA_R_32F, 1, &zero, self.out, CUDA_R_32F, 1, CUBLAS_COMPUTE_32F,
                      CUBLAS_GEMM_DEFAULT));
}

// Rank 0 sends only once a second thread of rank 1 has used its GPU, as a table server does.
template <void Use(Rank &)>
bool loads_during_a_receive(bool planted) {
    std::atomic<bool> served = false, used = false;
    return on_two_ranks([&](Rank &self) {
        self.greet();
        if (self.rank == 0) {
            while (!served)
                usleep(1000);
            self.send();
            self.finish();
            return true;
        }
        Bench table;
        if (!planted)
            Use(self);
        self.receive();
        std::thread server([&] {
            must(cudaSetDevice(1));
            // Until the first thread is past its call, or has blocked this one.
            do
                must(cudaStreamSynchronize(table.stream));
            while (!used);
            served = true;
        });
        Use(self);
        used = true;
        server.join();
        return self.gives_input();
    });
}

} // namespace

std::vector<Fault> nccl_faults() {
    return {
        {"two ranks on one GPU", shares_a_gpu, "Duplicate GPU"},
        {"both ranks send first", [](bool planted) { return takes_turns(true, planted); },
         "deadlock: .* both wait to send"},
        {"both ranks send before they connect",
         [](bool planted) { return takes_turns(false, planted); },
         "deadlock: .* both wait to send"},
        {"unequal counts",
         [](bool planted) { return takes_turns(true, false, value_count - planted); },
         "size mismatch"},
        {"a peer has gone", loses_a_peer, "rank 1 has gone"},
        {"no wait for a receive", reads_before_arrival, nullptr, "GRAMLINE_EMU_STREAMS=lazy"},
        {"an abort before its graphs are destroyed", keeps_a_graph, "ncclCommAbort would hang"},
        {"a graph at only one end", captures_at_both_ends, "only one end .* is in a graph"},
        {"two communicators at once",
         [](bool planted) { return uses_two_communicators(!planted, true); },
         "two communicators may run at once"},
        {"two communicators in different orders",
         [](bool planted) { return uses_two_communicators(true, !planted); },
         "deadlock: .* in different orders"},
        {"a kernel lets the next start, and then waits",
         [](bool planted) { return waits_in_a_kernel(planted, 1); },
         "after letting the next kernel start"},
        {"a kernel waits on every multiprocessor",
         [](bool planted) { return waits_in_a_kernel(false, planted ? 4 : 2); },
         "more than half of the multiprocessors"},
        {"a kernel loads during a receive", loads_during_a_receive<launch_idle_kernel>,
         "deadlock: a kernel's first launch", "GRAMLINE_EMU_PATIENCE=1"},
        {"cuBLAS loads during a receive", loads_during_a_receive<multiply>,
         "deadlock: (cublasCreate|a cuBLAS product)", "GRAMLINE_EMU_PATIENCE=1"},
    };
}
