// Vectors of LANES numbers. Shorts and Pairs have two in each lane.

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));
typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t Pairs __attribute__((vector_size(LANES * 4)));
