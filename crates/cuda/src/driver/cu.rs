//! Enumerators of cuda.h.

use std::ffi::{c_int, c_uint};

pub(super) const DEVICE_MULTIPROCESSOR_COUNT: c_int = 16;
pub(super) const DEVICE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub(super) const DEVICE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub(super) const DEVICE_MEMORY_POOLS_SUPPORTED: c_int = 115;
pub(super) const DEV_RESOURCE_TYPE_SM: c_int = 1;
pub(super) const FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub(super) const JIT_INFO_LOG_BUFFER: c_int = 3;
pub(super) const JIT_INFO_LOG_BUFFER_SIZE_BYTES: c_int = 4;
pub(super) const JIT_ERROR_LOG_BUFFER: c_int = 5;
pub(super) const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: c_int = 6;
pub(super) const JIT_LOG_VERBOSE: c_int = 12;
pub(super) const LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_int = 4;
pub(super) const LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;
pub(super) const MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub(super) const MEM_LOCATION_TYPE_DEVICE: c_int = 1;
pub(super) const MEMPOOL_RELEASE_THRESHOLD: c_int = 4;
pub(super) const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const STREAM_PER_THREAD: usize = 2;
pub(super) const TENSOR_MAP_DATA_TYPE_UINT8: c_int = 0;
pub(super) const TENSOR_MAP_DATA_TYPE_UINT16: c_int = 1;
pub(super) const TENSOR_MAP_DATA_TYPE_UINT32: c_int = 2;
pub(super) const TENSOR_MAP_INTERLEAVE_NONE: c_int = 0;
pub(super) const TENSOR_MAP_SWIZZLE_128B: c_int = 3;
pub(super) const TENSOR_MAP_L2_PROMOTION_128B: c_int = 2;
pub(super) const TENSOR_MAP_OOB_FILL_ZEROS: c_int = 0;
