#pragma once

// Included first in every file of a sanitizer build. The prebuilt abseil and protobuf know nothing
// of the annotations and layouts that their headers would otherwise switch to.

#include <absl/base/config.h>

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
