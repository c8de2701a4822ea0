// Every kernel, written once. Each .cpp file of isa/ includes this inside an unnamed namespace, after it
// has defined:
//
//   LANES                  the vector width
//   Floats, Words, ...     the vectors of isa/types.h
//   Activation             float, or uint16_t (bfloat16) together with HAS_PAIR_DOT and pair_dot()
//   fma(), lane_bits()     multiply-add, and the lanes of a comparison as the bits of an integer
//   FUSED                  whether fma() rounds only once
//   integer_dot()          adds the dot products of pairs of 16-bit integers to 32-bit sums
//   byte_dot()             adds the dot products of four weights and four signed bytes to sums
//   SHORT_SUMS             whether it adds them as two pairs, to each lane's two 16-bit halves
//   SIGNED_BYTES           whether it takes weights of all 8 bits as signed. Narrower ones are never negative
//   look_up()              replaces each byte with its entry of a table of 16
//   from_float16(), low_float16()   widen a vector of float16, and the low half of each word
//   FULL_STORAGE           BFLOAT16 or INT16, whichever multiplies faster
//   TILE_ROWS, PANEL_VECTORS   the tile of sums that fits the registers
//   BLOCK_TILE_ROWS        its height for quantized weights
//   GROUP_PANELS           panels in one task of a linear layer
//   PREFETCH_BYTES         how far ahead a single pass over the weights reads

#include "vector.h"
#include "tile.h"
#include "fixed_point.h"
#include "block_formats.h"
#include "quantize.h"
#include "packing.h"
#include "activations.h"
#include "linear_outputs.h"
#include "block_inputs.h"
#include "block_linear.h"
#include "linear.h"
#include "lora.h"
#include "experts.h"
#include "norm.h"
#include "hadamard.h"
#include "kv_store.h"
#include "attention_tiles.h"
#include "attention.h"
#include "slots.h"
#include "convolution.h"
#include "scan.h"
#include "cutoff.h"
#include "sampling.h"
#include "probes.h"

constexpr Isa describe(const char* name) {
  return {name, LANES, PANEL_COLUMNS, GROUP_PANELS * PANEL_COLUMNS, sizeof(Activation), FULL_STORAGE,
          pack_column, pack_blocks, span_bytes, round_inputs, linear, shrink, adapted_linear, embed,
          add_norm, sum_squares, norm_share, gate, mix,
          store_keys_values, attend,
          convolve, prepare_scan, scan, gated_norm,
          mask, temperature, top_k, top_p, min_p, typical_p, pick, best,
          read_all, multiply_idly};
}
