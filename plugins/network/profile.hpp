// Platforms as data. docs/platforms.md has the format.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launcher/sdk/hooks.hpp"
#include "launcher/sdk/machine.hpp"

namespace gpulaunch::network {

// Holds when all that it names does. Texts are patterns, and of a list, one is enough.
struct Match {
  std::map<std::string, Strings> dmi;
  std::map<std::string, Strings> env;
  Strings pci;
  Strings gpus;  // the node has none of another model
  Strings paths;
  std::string link_layer;
  double least_gbps = 0;
  double least_interfaces = 0;
};

struct VendorLibrary {
  Strings names;
  Strings directories;
};

struct Requirement {
  std::string what;
  Strings paths;
  std::string fix;
};

struct VendorTransport {
  Strings names;  // as NCCL_NET takes them, the one to set first
  bool pin = true;
  bool over_verbs = false;
  bool needs_rdma_device = false;
  std::string provider;
  std::string install;
  VendorLibrary plugin;
  std::vector<VendorLibrary> libraries;
  std::vector<Requirement> requirements;
};

struct VariableSet {
  std::vector<Match> matches;  // none: always
  bool with_script = false;    // the vendor's script does not replace it
  std::map<std::string, std::string> env;
  std::map<std::string, Strings> files;  // a variable gets the first that exists
};

struct Profile {
  std::string name;
  std::string title;
  double priority = 0;
  std::vector<Match> matches;
  Strings interfaces;
  std::string link_layer;
  Strings port_interfaces;
  bool pin_gid = false;
  VendorTransport transport;
  Strings scripts;
  std::map<std::string, std::string> script_env;
  std::vector<VariableSet> variable_sets;  // a later one wins
};

// The site's and the built-in ones, in the order in which they are tried. Throws UsageError.
std::vector<Profile> load_profiles(const JobInfo& job);

struct Evidence {
  const Tree& tree;
  const Inventory& inventory;
  const Environment& env;
};

// The files that a pattern names in the tree, or else, unless they describe hardware, on the running system.
Strings find_files(const Tree& tree, const Strings& patterns);
bool any_holds(const std::vector<Match>& matches, const Evidence& evidence);
// The profile that --platform names, or else the first that matches. Null for none.
const Profile* recognise(const std::vector<Profile>& profiles, const JobInfo& job, const Evidence& evidence);

}  // namespace gpulaunch::network
