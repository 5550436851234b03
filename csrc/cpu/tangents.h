// The outputs' derivative along a direction (dW, db) in parameter space, beside the forward sweep:
//
//   t_l = slope_l * (W_l t_{l-1} + dW_l z_{l-1} + db_l).
//
// The direction is packed as a second chain. A worker holds two more panels, for the tangents.
#pragma once
#include "cpu/sweep.h"

namespace lipkern::LIPKERN_ISA {

template <class T>
void compute(const TangentsJob& job, const Context& context) {
  const int64_t depth = job.chain.depth;
  Layer* layers = allocate<Layer>(context, depth);
  const T* next = static_cast<const T*>(job.direction);
  for (int64_t l = 0; l < depth; ++l) {
    Layer& layer = layers[l] = job.chain.layers[l];
    layer.weight = next, layer.bias = next + layer.out * layer.in;
    next += layer.out * (layer.in + 1);
  }
  const Chain moves{job.chain.precision, 1, depth, layers};
  const PackedChain<T> net(job.chain, depth, context), direction(moves, depth, context);
  const auto save = [&](const Sweep<T>& tile, const Vec<T>* tangent) {
    T* rows = static_cast<T*>(job.tangents) + tile.first * net.outputs();
    store_panel(rows, net.outputs(), tangent, tile.count, net.outputs());
  };
  const Split split = fine_split(net, job.samples, 3, context);
  for_each_sweep(net, job.samples, split, 2 * net.widest, context, [&](const Sweep<T>& sweep, int64_t) {
    const auto panel = [&](int64_t l) { return sweep.spare + l % 2 * net.widest * kVectors; };
    const auto apply_slopes = [&](int64_t l) {
      const auto scale = [&](const auto&, Vec<T>* tangent, const Vec<T>* slope) {
        for (int64_t i = 0; i < layers[l].out * kVectors; ++i) tangent[i] *= slope[i];
      };
      sweep.each(scale, panel(l), sweep.slope(l));
      return panel(l);
    };
    sweep.forward(job.x, false, [&](int64_t l, const Vec<T>* input) {
      const Layer& move = layers[l];
      const T* bias = static_cast<const T*>(move.bias);
      sweep.in_groups({direction.forward(0, l), 0, move.out, 0, move.in, input, panel(l), nullptr, bias},
                      multiply<Ending::kStore, T>);
      if (l > 0)
        sweep.in_groups({net.forward(0, l), 0, move.out, 0, move.in, apply_slopes(l - 1), panel(l)},
                        multiply<Ending::kAdd, T>);
    });
    sweep.each(save, apply_slopes(depth - 1));
  });
}

}  // namespace lipkern::LIPKERN_ISA
