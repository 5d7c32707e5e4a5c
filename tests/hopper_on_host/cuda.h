// The driver's tensor maps, for four dimensions of 16-bit values.
#pragma once

#include <cstdint>

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;

enum {
  CU_TENSOR_MAP_DATA_TYPE_UINT16,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
};

struct alignas(64) CUtensorMap {
  const uint8_t* values;
  uint64_t sizes[4], strides[4];
  uint32_t box[4];
};

inline int cuTensorMapEncodeTiled(CUtensorMap* map, int, int, void* values, const uint64_t* sizes,
                                  const uint64_t* strides, const uint32_t* box, const uint32_t*,
                                  int, int, int, int) {
  map->values = static_cast<const uint8_t*>(values);
  for (int i = 0; i < 4; ++i) {
    map->sizes[i] = sizes[i], map->strides[i] = i ? strides[i - 1] : 2, map->box[i] = box[i];
  }
  return (reinterpret_cast<uintptr_t>(values) | strides[0] | strides[1] | strides[2]) % 16;
}
