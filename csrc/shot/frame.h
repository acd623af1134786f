// A point's local frame: the principal axes of its neighbours' offsets, each turned to where most of them
// lie.
#pragma once

#include "shot/neighbour.h"

namespace meshattn::shot {

constexpr int kFewestNeighbours = 5;

// Neighbours lie on a line if their second moment is below this share of the first.
template <class T>
constexpr T kThinnest = T(1e-5);

template <class T>
struct Frame {
  Triple<T> x, y, z;
};

// What one neighbour adds to several sums. Each is from -1 to 1, and zero for a neighbour of all zeros.
template <class V, int count>
struct Terms {
  V values[count];
};

template <class T>
struct Eigenpair {
  T value;
  Triple<T> vector;
};

// One Jacobi rotation: clears `pq`, the entry between p and q. `rp` and `rq` are theirs with the third axis.
template <class T>
MESHATTN_INLINE void rotate(Eigenpair<T>& p, Eigenpair<T>& q, T& pq, T& rp, T& rq) {
  const T half_gap = (q.value - p.value) / 2, hypotenuse = square_root(half_gap * half_gap + pq * pq);
  if (hypotenuse == 0) return;
  const T tangent = pq / (half_gap < 0 ? half_gap - hypotenuse : half_gap + hypotenuse);
  const T cosine = 1 / square_root(1 + tangent * tangent), sine = tangent * cosine;
  p.value -= tangent * pq, q.value += tangent * pq, pq = 0;
  T* const pairs[4][2] = {
      {&rp, &rq}, {&p.vector.x, &q.vector.x}, {&p.vector.y, &q.vector.y}, {&p.vector.z, &q.vector.z}};
  MESHATTN_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    const T a = *pairs[pair][0], b = *pairs[pair][1];
    *pairs[pair][0] = cosine * a - sine * b, *pairs[pair][1] = sine * a + cosine * b;
  }
}

template <class T>
MESHATTN_INLINE void put_larger_first(Eigenpair<T>& first, Eigenpair<T>& second) {
  const Eigenpair<T> a = first, b = second;
  if (a.value < b.value) first = b, second = a;
}

// Largest first, from the moments xx, yy, zz, xy, xz, yz. The values are scaled to add up to one.
template <class T>
MESHATTN_INLINE void find_principal_axes(const T* moments, Eigenpair<T> (&axes)[3]) {
  constexpr int kMostSweeps = 8;  // convergence is quadratic, and four is usual
  constexpr T kRounding = sizeof(T) == 4 ? FLT_EPSILON : DBL_EPSILON;
  const T scale = 1 / (moments[0] + moments[1] + moments[2]);
  axes[0] = {moments[0] * scale, {1, 0, 0}};
  axes[1] = {moments[1] * scale, {0, 1, 0}};
  axes[2] = {moments[2] * scale, {0, 0, 1}};
  T xy = moments[3] * scale, xz = moments[4] * scale, yz = moments[5] * scale;
  for (int sweep = 0; sweep < kMostSweeps && magnitude(xy) + magnitude(xz) + magnitude(yz) > kRounding / 8;
       ++sweep) {
    rotate(axes[0], axes[1], xy, xz, yz);
    rotate(axes[0], axes[2], xz, xy, yz);
    rotate(axes[1], axes[2], yz, xy, xz);
  }
  put_larger_first(axes[0], axes[1]);
  put_larger_first(axes[1], axes[2]);
  put_larger_first(axes[0], axes[1]);
}

// Follows the first of three sums that is not negligible: the neighbours' sides, their offsets, and their
// normals, which settle a flat patch. Where symmetry cancels them all, it follows a fixed, skew direction.
template <class T>
MESHATTN_INLINE Triple<T> oriented(const Triple<T>& axis, const T* sums) {
  T lean = axis.dot(Triple<T>{1, T(3.14), T(9.87)});
  MESHATTN_UNROLL
  for (int rule = 2; rule >= 0; --rule) lean = magnitude(sums[rule]) > kNegligible<T> ? sums[rule] : lean;
  return axis.times(lean < 0 ? -1 : 1);
}

// Returns false if the neighbours are too few or lie on a line. `neighbourhood.sum(terms_of)` must add up
// terms_of(Neighbour<V>) over them, into Terms of T.
template <class V, class T, class Neighbourhood>
MESHATTN_INLINE bool find_frame(Neighbourhood& neighbourhood, Frame<T>& frame) {
  const Terms<T, 7> moments = neighbourhood.template sum<7>([](const Neighbour<V>& neighbour) {
    const Triple<V>& offset = neighbour.offset;
    const V distance = square_root(offset.dot(offset));
    const Triple<V> weighted = offset.times(1 - distance);
    return Terms<V, 7>{{weighted.x * offset.x, weighted.y * offset.y, weighted.z * offset.z,
                        weighted.x * offset.y, weighted.x * offset.z, weighted.y * offset.z,
                        distance > 0 ? V{} + 1 : V{}}};
  });
  if (moments.values[6] < kFewestNeighbours) return false;
  Eigenpair<T> axes[3];
  find_principal_axes(moments.values, axes);
  if (!(axes[1].value > kThinnest<T> * axes[0].value)) return false;

  const Triple<T> widest = axes[0].vector, thinnest = axes[2].vector;
  const Terms<T, 6> leans = neighbourhood.template sum<6>([&](const Neighbour<V>& neighbour) {
    const auto side = [](V along) { return along > 0 ? V{} + 1 : along < 0 ? V{} - 1 : V{}; };
    const V x = component(neighbour.offset, widest), z = component(neighbour.offset, thinnest);
    return Terms<V, 6>{
        {side(x), x, component(neighbour.normal, widest), side(z), z, component(neighbour.normal, thinnest)}};
  });
  const Triple<T> x = oriented(widest, leans.values), z = oriented(thinnest, leans.values + 3);
  frame = {x, {z.y * x.z - z.z * x.y, z.z * x.x - z.x * x.z, z.x * x.y - z.y * x.x}, z};
  return true;
}

}  // namespace meshattn::shot
