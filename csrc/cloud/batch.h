// How the CPU's threads share a batch of clouds.
#pragma once

#include <utility>

#include "core/arena.h"
#include "core/threads.h"

namespace meshattn::MESHATTN_TARGET {

// An array of `count` objects that are each made as T(arena, arguments...).
template <class T, class... Arguments>
T* make_array(Arena& arena, int64_t count, const Arguments&... arguments) {
  T* const array = arena.take<T>(count);
  for (int64_t item = 0; item < count; ++item) {
    const T made(arena, arguments...);
    if (!arena.is_measuring) memcpy(static_cast<void*>(array + item), &made, sizeof made);
  }
  return array;
}

// Calls prepare(workspace, cloud, local) for each cloud, then answer(workspace, cloud, begin, end, local) for
// ranges of its queries. `local` is the calling thread's own pointer from make_local(arena).
template <class Workspace, class Contract, class MakeLocal, class Prepare, class Answer>
void answer_queries(const Contract& args, const Context& context, const MakeLocal& make_local,
                    const Prepare& prepare, const Answer& answer) {
  const int threads = double(args.batch) * args.query_count * args.size < 100000 ? 1 : context.threads;
  // Many clouds go to one thread each, which keeps them in its cache. A few are shared by all threads.
  const bool shared = threads > 1 && args.batch < 4 * threads;
  struct Local {
    Local(Arena& arena, const MakeLocal& make) : pointer(make(arena)) {}
    decltype(make_local(std::declval<Arena&>())) pointer;
  };
  const Local* locals = nullptr;
  Workspace* const workspaces = in_scratch(context, [&](Arena& arena) {
    locals = make_array<Local>(arena, threads, make_local);
    return make_array<Workspace>(arena, shared ? args.batch : threads, args);
  });
  parallel_for(args.batch, threads, [&](int64_t cloud, int worker) {
    prepare(workspaces[shared ? cloud : worker], cloud, locals[worker].pointer);
    if (!shared) answer(workspaces[worker], cloud, 0, args.query_count, locals[worker].pointer);
  });
  if (!shared) return;
  // Few queries, which may each be long, still reach every thread.
  const int64_t per_task = smaller<int64_t>(ceil_divide(args.batch * args.query_count, threads), 64);
  const int64_t tasks = ceil_divide(args.query_count, per_task);
  parallel_for(args.batch * tasks, threads, [&](int64_t task, int worker) {
    const int64_t cloud = task / tasks, begin = task % tasks * per_task;
    answer(workspaces[cloud], cloud, begin, smaller(begin + per_task, args.query_count),
           locals[worker].pointer);
  });
}

}  // namespace meshattn::MESHATTN_TARGET
