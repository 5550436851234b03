// Operator norms of input Jacobians. A Jacobian is swept one line at a time along its shorter side:
// rows backward, or columns forward. For p = 1 and inf each line is reduced as it comes. For p = 2 the
// lines are kept, and the norm is the root of the top eigenvalue of their small Gram matrix.
#pragma once
#include "cpu/eigenvalues.h"
#include "cpu/sweep.h"

namespace lipkern::LIPKERN_ISA {

// `lines` holds `count` panels of `length` columns, and is followed by eigenvalue_memory(count) vectors.
template <class T>
void spectral_norms(Vec<T>* lines, int64_t count, int64_t length, Vec<T>* norms) {
  Vec<T> unit[kVectors], *gram = lines + count * length * kVectors;
  row_maxima<T>(lines, count * length, unit);
  for (int v = 0; v < kVectors; ++v) {
    unit[v] = unit_for(unit[v] > Format<T>::kTiny ? unit[v] : splat(Format<T>::kTiny));
    const Vec<T> shrink = T(1) / unit[v];
    for (int64_t k = 0; k < count * length; ++k) lines[k * kVectors + v] *= shrink;
  }
  const int64_t stride = eigenvalue_memory(count);
  for (int64_t i = 0; i < count; ++i)
    for (int64_t j = 0; j <= i; ++j) {
      const Vec<T>*a = lines + i * length * kVectors, *b = lines + j * length * kVectors;
      Vec<T> dots[kVectors];
      row_sums<T>(length, dots, [=](int64_t k, int) { return a[k] * b[k]; });
      for (int v = 0; v < kVectors; ++v) gram[v * stride + triangle(i) + j] = dots[v];
    }
  for (int v = 0; v < kVectors; ++v)
    norms[v] = unit[v] * root<T>(top_eigenvalue<T>(gram + v * stride, count));
}

template <class T>
struct JacobianLines {
  bool are_rows;
  int64_t count, length;

  JacobianLines(int64_t inputs, int64_t outputs)
      : are_rows(outputs <= inputs), count(lesser(inputs, outputs)), length(greater(inputs, outputs)) {}

  int64_t spare_columns(Norm norm) const {
    return norm == Norm::kTwo && count > 1 ? count * length + eigenvalue_memory(count) : length;
  }

  const Vec<T>* line(const Sweep<T>& sweep, int64_t i) const {
    return are_rows ? sweep.backward_from(i, -1, kNoVisit) : sweep.forward_from(i);
  }

  void norms(const Sweep<T>& sweep, Norm norm, Vec<T>* result) const {
    const int64_t size = length * kVectors;
    if (norm == Norm::kTwo) {
      if (count == 1) return row_lengths<T>(line(sweep, 0), length, result);
      for (int64_t i = 0; i < count; ++i) copy(sweep.spare + i * size, line(sweep, i), size);
      spectral_norms<T>(sweep.spare, count, length, result);
    } else if ((norm == Norm::kInfinity) == are_rows) {  // the largest sum along a line
      fill(result, kVectors, Vec<T>{});
      for (int64_t i = 0; i < count; ++i) {
        Vec<T> sums[kVectors];
        row_sums<T>(length, sums,
                    [values = line(sweep, i)](int64_t k, int) { return magnitude<T>(values[k]); });
        for (int v = 0; v < kVectors; ++v) result[v] = larger(result[v], sums[v]);
      }
    } else {  // the largest sum across the lines
      fill(sweep.spare, size, Vec<T>{});
      for (int64_t i = 0; i < count; ++i) {
        const Vec<T>* values = line(sweep, i);
        for (int64_t k = 0; k < size; ++k) sweep.spare[k] += magnitude<T>(values[k]);
      }
      row_maxima<T>(sweep.spare, length, result);
    }
  }
};

// The first largest value offered, or the first NaN.
template <class T>
struct Leader {
  T value;
  int64_t where;

  void offer(T candidate, int64_t place) {
    if (!(candidate <= value) && value == value) value = candidate, where = place;
  }
};

template <class T>
void compute(const InputNormsJob& job, const Context& context) {
  const JacobianLines<T> lines(job.chain.layers[0].in, job.chain.layers[job.chain.depth - 1].out);
  const PackedChain<T> net(job.chain, lines.are_rows ? 0 : job.chain.depth, context);
  const Split split = fine_split(net, job.samples, 1 + lines.count);
  Leader<T>* leaders = allocate<Leader<T>>(context, split.per_run, job.chain.runs);
  fill(leaders, split.per_run * job.chain.runs, {-1, 0});
  for_each_tile(net, job.samples, split, lines.spare_columns(job.norm), context,
                [&](const Sweep<T>& sweep, int64_t task) {
                  Vec<T> norms[kVectors];
                  sweep.forward(job.x, false, kNoVisit);
                  lines.norms(sweep, job.norm, norms);
                  store_column(static_cast<T*>(job.norms) + sweep.run * job.samples + sweep.first, norms,
                               sweep.count);
                  Leader<T>& leader = leaders[task];
                  if (!any(~(larger(larger(norms[0], norms[1]), norms[2]) <= leader.value))) return;
                  for (int64_t s = 0; s < sweep.count; ++s)
                    leader.offer(elements<T>(norms)[s], sweep.first + s);
                });
  for (int64_t run = 0; run < job.chain.runs; ++run) {
    Leader<T>* own = leaders + run * split.per_run;
    for (int64_t task = 1; task < split.per_run; ++task) own->offer(own[task].value, own[task].where);
    static_cast<T*>(job.largest)[run] = own->value;
    job.where[run] = own->where;
  }
}

}  // namespace lipkern::LIPKERN_ISA
