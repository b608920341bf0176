// Makes threads meet inside the native code. The GIL orders all that they do one after the other,
// so ThreadSanitizer sees a race only between calls that have both given it up. The modules are
// linked to take the GIL back through here, where a thread first waits a moment for company.
//
// This file is built without the sanitizer, which would take its atomics for synchronisation.
#include <Python.h>
#include <unistd.h>

#include <atomic>

namespace {
constexpr int kLongestWaitMs = 100;
std::atomic<long> entered, inside;
std::atomic<bool> is_waiting;
thread_local long ticket, releases, meetings;
thread_local bool had_company;
}  // namespace

extern "C" {

PyThreadState* __wrap_PyEval_SaveThread() {
  ticket = ++entered;
  had_company = ++inside > 1;
  ++releases;
  return PyEval_SaveThread();
}

void __wrap_PyEval_RestoreThread(PyThreadState* state) {
  const auto has_met = [] { return had_company || entered != ticket; };
  for (int ms = 0; is_waiting && ms < kLongestWaitMs && !has_met(); ++ms) usleep(1000);
  meetings += has_met();
  --inside;
  PyEval_RestoreThread(state);
}

void wait_for_company(bool wanted) { is_waiting = wanted; }
long thread_releases() { return releases; }
long thread_meetings() { return meetings; }
}
