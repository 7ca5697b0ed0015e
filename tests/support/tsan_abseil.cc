// Tells ThreadSanitizer about the prebuilt absl::Mutex and absl::CondVar, whose insides it cannot
// see. The linker sends their callers here; see tests/CMakeLists.txt.

#include <absl/synchronization/mutex.h>

#define TD_ABSL "_ZN4absl12lts_20260107"
#define TD_LOCK TD_ABSL "5Mutex4lockEv"
#define TD_UNLOCK TD_ABSL "5Mutex6unlockEv"
#define TD_WAIT \
  TD_ABSL "7CondVar10WaitCommonEPNS0_5MutexENS0_24synchronization_internal13KernelTimeoutE"

namespace tdserve {

using Timeout = absl::synchronization_internal::KernelTimeout;

void NoteAcquire(void* address) __asm__("__tsan_acquire");
void NoteRelease(void* address) __asm__("__tsan_release");

void RealLock(absl::Mutex* mutex) __asm__("__real_" TD_LOCK);
void RealUnlock(absl::Mutex* mutex) __asm__("__real_" TD_UNLOCK);
bool RealWait(absl::CondVar* condition, absl::Mutex* mutex,
              Timeout timeout) __asm__("__real_" TD_WAIT);

void Lock(absl::Mutex* mutex) __asm__("__wrap_" TD_LOCK);
void Unlock(absl::Mutex* mutex) __asm__("__wrap_" TD_UNLOCK);
bool Wait(absl::CondVar* condition, absl::Mutex* mutex, Timeout timeout) __asm__("__wrap_" TD_WAIT);

void Lock(absl::Mutex* mutex) {
  RealLock(mutex);
  NoteAcquire(mutex);
}

void Unlock(absl::Mutex* mutex) {
  NoteRelease(mutex);
  RealUnlock(mutex);
}

bool Wait(absl::CondVar* condition, absl::Mutex* mutex, Timeout timeout) {
  NoteRelease(mutex);
  const bool timed_out = RealWait(condition, mutex, timeout);
  NoteAcquire(mutex);
  return timed_out;
}

}  // namespace tdserve
