// For plugins' hooks that run in a probe: other processes, sockets and vendor libraries.
#pragma once

#include "launcher/base/fd.hpp"
#include "launcher/base/shared_library.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/process/probe.hpp"
#include "launcher/process/spawn.hpp"
