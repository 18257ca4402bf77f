// The twin of as much of NCCL's nccl_device.h as the links use. doubles/windows.cpp does the work.
#ifndef GL_EMU_NCCL_DEVICE_H
#define GL_EMU_NCCL_DEVICE_H
#include <cstdint>
#include <nccl.h>

struct ncclWindow_vidmem;

struct ncclTeam_t {
    int nRanks, rank, stride;
};

struct ncclDevCommRequirements {
    bool ginForceEnable;
    int lsaBarrierCount, ginContextCount, ginSignalCount, ginCounterCount;
};

struct ncclDevComm {
    int rank, nRanks, ginContextCount, ginSignalCount;
    ncclWindow_vidmem *signals;
};

extern "C" {
ncclTeam_t ncclTeamLsa(ncclComm_t);
ncclResult_t ncclDevCommCreate(ncclComm_t, const ncclDevCommRequirements *, ncclDevComm *);
ncclResult_t ncclDevCommDestroy(ncclComm_t, const ncclDevComm *);
}

inline ncclTeam_t ncclTeamWorld(const ncclDevComm &comm) {
    return {comm.nRanks, comm.rank, 1};
}

void *ncclGetLocalPointer(ncclWindow_vidmem *, size_t offset);
void *ncclGetLsaPointer(ncclWindow_vidmem *, size_t offset, int peer);

struct ncclCoopThread {};

struct ncclGinDescriptorSmem {
    alignas(16) char bytes[64];
};

struct ncclGin_DescriptorSmem {
    ncclGinDescriptorSmem *descriptor;
};

struct ncclGin_SignalAdd {
    uint32_t signal;
    uint64_t value;
};

struct ncclGin_CounterInc {
    uint32_t counter;
};

// A put reads its source as late as it may: when this GPU next reads its one counter.
class ncclGin {
  public:
    ncclGin(const ncclDevComm &, int context);
    void put(ncclTeam_t, int peer, ncclWindow_vidmem *to, size_t to_offset, ncclWindow_vidmem *from,
             size_t from_offset, size_t bytes, ncclGin_SignalAdd, ncclGin_CounterInc,
             ncclCoopThread, ncclGin_DescriptorSmem) const;
    void signal(ncclTeam_t, int peer, ncclGin_SignalAdd, ncclCoopThread,
                ncclGin_DescriptorSmem) const;
    uint64_t readSignal(uint32_t signal) const;
    uint64_t readCounter(uint32_t counter) const;

  private:
    const ncclDevComm &comm;
};

#endif
