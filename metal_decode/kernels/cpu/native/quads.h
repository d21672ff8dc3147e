// How a strip stores its rows' bit fields: interleaved, so that each of the 16 rows has a 32-bit SIMD lane.
// `pack` writes one row. The call operators read one vector of rows, part h of kParts.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

// Two bytes of each row, usually a float16.
struct Halves {
  uint16_t rows[kStripRows];
  void pack(int row, const uint8_t* from) { rows[row] = load<uint16_t>(from); }
  MD_METHOD F32xN operator()(int h) const { return load_f16(rows + kLanes * h); }
};

// 4 * Count bytes of each row.
template <int Count> struct Words {
  uint32_t rows[Count][kStripRows];
  void pack(int row, const uint8_t* from) {
    MD_UNROLL for (int i = 0; i < Count; i++) rows[i][row] = load<uint32_t>(from + 4 * i);
  }
  MD_METHOD U8xN operator()(int i, int h) const { return load<U8xN>(rows[i] + kLanes * h); }
};

// A group of 32 integers of each row, as eight quads. A quad is four neighbouring integers, one in each byte of a lane.
// Each word holds as many whole quads as fit, so that most need only a mask. The bits that are left at the top of the
// bytes hold the last quads, in pieces.
template <int Bits> struct Quads {
  static constexpr int kPerWord = 8 / Bits, kWhole = Bits * kPerWord, kLeft = 8 % Bits;
  Words<Bits> words;

  // Calls visit(word, bit in the word's bytes, bit in the quad's bytes, mask in the quad's bytes) for each piece.
  template <class Visit> MD_INLINE void for_each_piece(int q, Visit visit) {
    if (q < kWhole) return visit(q / kPerWord, q % kPerWord * Bits, 0, (1 << Bits) - 1);
    const int start = (q - kWhole) * Bits;
    MD_UNROLL for (int word = 0; word < Bits; word++) {
      const int low = max(word * kLeft - start, 0), high = min((word + 1) * kLeft - start, Bits);
      if (low < high) visit(word, 8 - (word + 1) * kLeft + start + low, low, (1 << high) - (1 << low));
    }
  }

  // `quad(q)` returns the row's quad q. Bits above the lowest `Bits` of each byte are ignored.
  template <class Quad> MD_METHOD void pack(int row, Quad quad) {
    uint32_t packed[Bits] = {};
    MD_UNROLL for (int q = 0; q < 8; q++) {
      for_each_piece(q, [&](int word, int at, int low, uint32_t mask) MD_LAMBDA {
        packed[word] |= (quad(q) & mask * 0x01010101) >> low << at;
      });
    }
    MD_UNROLL for (int word = 0; word < Bits; word++) words.rows[word][row] = packed[word];
  }

  MD_METHOD U8xN operator()(int q, int h) const {
    U8xN quad{};
    for_each_piece(q, [&](int word, int at, int low, uint8_t mask) MD_LAMBDA {
      quad |= bits(words(word, h), at, low, mask);
    });
    return quad;
  }
};

// The values of the 16 nibbles, repeated to fill the widest vector.
struct Table {
  int8_t values[64] = {};
  constexpr Table(const int8_t (&sixteen)[16]) {
    for (int i = 0; i < 64; i++) values[i] = sixteen[i % 16];
  }
  MD_METHOD U8xN operator()(U8xN nibbles) const { return shuffle_bytes(load<U8xN>(values), nibbles); }
};

}  // namespace
}  // namespace md
