#pragma once

// Included first in every file of a ThreadSanitizer build, to keep abseil's layouts those of the
// prebuilt library.

#include <absl/base/config.h>

#undef ABSL_HAVE_THREAD_SANITIZER
