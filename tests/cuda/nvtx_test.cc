// NVTX ranges, as a profiler sees them. This program poses as one.

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include "tests/support/ranks.h"

namespace {

thread_local std::string* ranges = nullptr;

int push(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* attributes) {
  if (ranges != nullptr) *ranges += std::string("<") + attributes->message.ascii;
  return 0;
}

int pop(nvtxDomainHandle_t /*domain*/) {
  if (ranges != nullptr) *ranges += ">";
  return 0;
}

int inject(NvtxGetExportTableFunc_t get_table) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}

TEST(Ranges, EachCallHasOne) {
  std::string seen;
  ranges = &seen;
  tutti::Communicator comm = tutti::Communicator::from_environment();
  std::vector<int> in(3);
  std::vector<int> out(3);
  comm.allreduce(in);
  comm.exchange({{in, 0}}, {{out, 0}});
  ranges = nullptr;
  EXPECT_EQ(seen, "<allreduce><exchange>");
}

}  // namespace

extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = inject;
}
