// `Slab`, for the format that the kernel is compiled for.
#pragma once
#if CODE_BITS
#include <grouped.cuh>
#else
#include <exl2.cuh>
#endif
