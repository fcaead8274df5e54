// For plugins: text, files, time and JSON, and the plain values that describe a node.
#pragma once

#include "launcher/base/address.hpp"
#include "launcher/base/environment.hpp"
#include "launcher/base/files.hpp"
#include "launcher/base/json.hpp"
#include "launcher/base/parallel.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/text.hpp"
#include "launcher/base/time.hpp"
#include "launcher/model/finding.hpp"
#include "launcher/model/inventory.hpp"
#include "launcher/model/opinion.hpp"
