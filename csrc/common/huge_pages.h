// malloc maps each large result afresh, and faulting it in 4 KiB at a time would take longer than
// the kernel that fills it.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace dvdp {

inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kSmallestResult = 4 << 20;
  if (!data || bytes < kSmallestResult) return;
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(first), ((start + bytes) & ~(kHugePage - 1)) - first,
          MADV_HUGEPAGE);
#endif
}

}  // namespace dvdp
