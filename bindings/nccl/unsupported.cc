// What tutti cannot do: the device-side API, one-sided calls, and NCCL's settings. Each name must
// be here, or it would resolve to the real NCCL, which would then get a tutti handle. C names carry
// no signature, so these ignore their arguments, and this file leaves NCCL's declarations out.

#include <tutti/export.h>

namespace tutti::nccl {
int report_unsupported(const char* function) noexcept;  // NOLINT(readability-redundant-declaration)
}

namespace {

struct Team {
  int ranks;
  int rank;
  int stride;
};

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define UNSUPPORTED(name) \
  extern "C" TUTTI_API int name() { return tutti::nccl::report_unsupported(#name); }
// These functions have no result code, so they return an invalid team, rank or count.
#define WITHOUT_CODE(Type, name, ...)       \
  extern "C" TUTTI_API Type name() {        \
    tutti::nccl::report_unsupported(#name); \
    return __VA_ARGS__;                     \
  }
// NOLINTEND(bugprone-macro-parentheses)

UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclDevCommDestroy)
UNSUPPORTED(ncclGinBarrierCreateRequirement)
UNSUPPORTED(ncclLLA2ACreateRequirement)
UNSUPPORTED(ncclLsaBarrierCreateRequirement)
WITHOUT_CODE(int, ncclLLA2ACalcSlots, -1)
WITHOUT_CODE(int, ncclTeamRankToLsa, -1)
WITHOUT_CODE(int, ncclTeamRankToWorld, -1)
WITHOUT_CODE(Team, ncclTeamCft, {0, -1, 0})
WITHOUT_CODE(Team, ncclTeamCftMultimem, {0, -1, 0})
WITHOUT_CODE(Team, ncclTeamLsa, {0, -1, 0})
WITHOUT_CODE(Team, ncclTeamRail, {0, -1, 0})
WITHOUT_CODE(Team, ncclTeamWorld, {0, -1, 0})

UNSUPPORTED(ncclCommMemStats)
UNSUPPORTED(ncclGetLsaDevicePointer)
UNSUPPORTED(ncclGetLsaMultimemDevicePointer)
UNSUPPORTED(ncclGetMultimemDevicePointer)
UNSUPPORTED(ncclGetPeerDevicePointer)
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)
UNSUPPORTED(ncclWinGetUserPtr)
UNSUPPORTED(ncclGetMultimemDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDeviceLeInfo)
UNSUPPORTED(ncclSetEncryption)
UNSUPPORTED(ncclGetCftDeviceLeInfo)
UNSUPPORTED(ncclGinInboxA2ACreateRequirement)
UNSUPPORTED(ncclGinOutboxCreateRequirement)

UNSUPPORTED(ncclParamBind)
UNSUPPORTED(ncclParamDumpAll)
UNSUPPORTED(ncclParamGet)
UNSUPPORTED(ncclParamGetAllParameterKeys)
UNSUPPORTED(ncclParamGetI8)
UNSUPPORTED(ncclParamGetI16)
UNSUPPORTED(ncclParamGetI32)
UNSUPPORTED(ncclParamGetI64)
UNSUPPORTED(ncclParamGetParameter)
UNSUPPORTED(ncclParamGetStr)
UNSUPPORTED(ncclParamGetU8)
UNSUPPORTED(ncclParamGetU16)
UNSUPPORTED(ncclParamGetU32)
UNSUPPORTED(ncclParamGetU64)
