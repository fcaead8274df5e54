// What each worker runs, and under which variables: torchrun's contract.
#pragma once

#include <string>

#include "launcher/model/inventory.hpp"
#include "launcher/model/settings.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

struct WorkerContext {
  const WorkerSettings& settings;
  const Inventory& inventory;
  Environment env;
  message::Assigned place;
  int workers = 1;
  int gpus = 0;
  int workers_on_machine = 1;
  int first_local_rank = 0;
  int local_world_size = 1;
  int attempt = 0;
  bool store_is_served = true;
  std::string master_addr;
  int master_port = 0;
  std::string jax_coordinator;  // host:port; empty without JAX
  bool loopback_only = false;
  bool answers_for_slurm = false;
};

// Why rank 0 must host the workers' store; empty when we can.
std::string why_no_store(const WorkerSettings& settings, const Inventory& inventory, const Environment& env);
bool torch_is_older_than(const Inventory& inventory, std::string_view version);

// What is the same for every worker and attempt.
Environment shared_environment(Environment env, const Inventory& inventory, int workers_on_machine);
Command worker_command(const WorkerContext& context, int worker);
// For --exec: none of a worker's variables.
Command node_command(const WorkerContext& context, const Strings& entrypoint);

// Replaces $name and ${name}. Any other $, and $$, stay as they are.
std::string substitute(std::string_view source, const std::map<std::string, std::string>& macros);

}  // namespace gpulaunch
