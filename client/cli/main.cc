// The tdctl program.

#include <cstdlib>
#include <iostream>

#include <CLI/CLI.hpp>

#include "client/cli/commands.h"
#include "core/base/text.h"

namespace tdserve::cli {
namespace {

// CLI11 reads a word in brackets as a list, so `rm [a,b]` would remove two other names. It undoes
// the doubling of each character, and then leaves the word alone.
std::string Verbatim(const std::string& word) {
  if (!word.starts_with('[') || !word.ends_with(']')) return word;
  std::string doubled;
  for (const char character : word) doubled.append(2, character);
  return doubled;
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "tdctl " TDSERVE_VERSION);
    app_.footer(
        "A KEY is its names joined by /, as in next/obs, or a JSON array of names.\n"
        "The options for access are variables too: --ca-file is TDSERVE_CA_FILE.");
    app_.add_option("--address", arguments_.address,
                    "The server: HOST:PORT or unix:PATH, or several with commas between")
        ->envname("TDSERVE_ADDRESS")
        ->capture_default_str();
    app_.add_option("--token-file", arguments_.token_file,
                    "A file with the token; or set TDSERVE_TOKEN");
    app_.add_flag("--tls", arguments_.tls, "Use TLS, as the three below imply");
    app_.add_option("--ca-file", arguments_.ca_file, "Who signed the server's certificate");
    app_.add_option("--cert-file", arguments_.cert_file, "This client's certificate");
    app_.add_option("--key-file", arguments_.key_file, "Its private key");
    app_.add_flag("--json", arguments_.json, "Print JSON");
    app_.failure_message([](const CLI::App* app, const CLI::Error& error) {
      const std::vector<std::string> unknown = app->remaining();
      const bool lacks_command = app->get_subcommands().empty() && !unknown.empty();
      return (lacks_command ? "There is no command " + Quote(unknown[0]) : Escape(error.what())) +
             "\nRun with --help for more information.\n";
    });
    app_.require_subcommand(1)->fallthrough();
    AddTransfers();
    AddQueries();
    AddOperations();
    AddRowCommands();
    AddQueueCommands();
    AddServerCommands();
  }

  int Run(int argc, char** argv) {
    std::vector<std::string> words;  // CLI11 takes them last first.
    for (int i = argc - 1; i > 0; --i) words.push_back(Verbatim(argv[i]));
    CLI11_PARSE(app_, words);
    const absl::StatusOr<std::string> output = cli::Run(command_, arguments_);
    if (!output.ok()) {
      std::cerr << "tdctl: " << Escape(output.status().message()) << '\n';
      return EXIT_FAILURE;
    }
    return std::cout << *output << std::flush ? EXIT_SUCCESS : EXIT_FAILURE;
  }

 private:
  CLI::App& Add(const std::string& name, Command command, const std::string& help) {
    return *app_.add_subcommand(name, help)->callback([this, command] { command_ = command; });
  }

  // Bound to a vector, an option would split a word in brackets, such as a JSON array, at its
  // commas.
  static CLI::Option& AddRepeated(CLI::App& app, const std::string& flag,
                                  std::vector<std::string>& words, const std::string& help) {
    const auto add = [&words](const std::string& word) { words.push_back(word); };
    return *app.add_option_function<std::string>(flag, add, help + "; may be repeated")
                ->trigger_on_parse();
  }

  CLI::App& AddOnName(const std::string& name, Command command, const std::string& help) {
    CLI::App& added = Add(name, command, help);
    added.add_option("NAME", arguments_.name, "The tensordict")->required();
    return added;
  }

  CLI::App& AddOnView(const std::string& name, Command command, const std::string& help) {
    CLI::App& added = AddOnName(name, command, help);
    AddRepeated(added, "--at", arguments_.at, "Only this nested tensordict").type_name("KEY");
    AddRepeated(added, "--select", arguments_.select, "Only this entry").type_name("KEY");
    AddRepeated(added, "--exclude", arguments_.exclude, "Without this entry").type_name("KEY");
    added.add_option("--rows", arguments_.rows, "Only these rows: 3 or 0,2,5 or START:STOP[:STEP]");
    return added;
  }

  void AddInputFile(CLI::App& command) {
    command
        .add_option("FILE", arguments_.file,
                    "The file, a sharded model's .index.json, or - for standard input")
        ->required();
    command
        .add_option("--batch-dims", arguments_.batch_dims,
                    "How many leading dimensions of a plain file's tensors are its batch size")
        ->check(CLI::NonNegativeNumber);
  }

  void AddRowCommands() {
    CLI::App& append = AddOnName("append", Append, "Add the rows of a safetensors file");
    AddInputFile(append);
    append.add_option("--max-rows", arguments_.max_rows, "Drop the oldest rows past this many");

    CLI::App& wait = AddOnName("wait", Wait, "Wait until a name exists");
    wait.add_option("--newer-than", arguments_.newer_than, "With a version after this one");
    wait.add_option("--min-rows", arguments_.count, "With at least this many rows");

    CLI::App& sample = AddOnView("sample", Sample, "Download random rows to a safetensors file");
    sample.add_option("COUNT", arguments_.count, "How many")->required();
    sample.add_option("FILE", arguments_.file, "The file to write, or - for standard output")
        ->required();
    sample.add_option("--seed", arguments_.seed, "Draw the same rows each time");
    sample.add_flag("--without-replacement", arguments_.without_replacement, "Draw no row twice");

    CLI::App& take =
        AddOnName("take", Take, "Wait for rows and move the first ones to another name");
    take.add_option("COUNT", arguments_.count, "How many")->required();
    take.add_option("--save-as", arguments_.save_as, "A name for them")->required();
    for (CLI::App* waiting : {&wait, &take})
      waiting->add_option("--timeout", arguments_.timeout, "Fail after this long, such as 30s");
  }

  void AddQueueCommands() {
    CLI::App& queue =
        *app_.add_subcommand("queue", "Work with a queue; show and status explain one");
    queue.require_subcommand(1);
    const auto add = [&](const std::string& name, Command command,
                         const std::string& help) -> CLI::App& {
      CLI::App& added =
          *queue.add_subcommand(name, help)->callback([this, command] { command_ = command; });
      added.add_option("NAME", arguments_.name, "The queue")->required();
      return added;
    };
    CLI::App& create = add("create", CreateQueue, "Create a queue, or check the settings of one");
    create.add_option("--key", arguments_.key, "The column that tells the rows apart")->required();
    CLI::Option& consumer =
        AddRepeated(create, "--consumer", arguments_.consumers, "Who gets every row");
    create.add_flag("--no-consumers", arguments_.no_consumers, "Keep rows until they are deleted")
        ->excludes(&consumer);
    create.add_option("--max-rows", arguments_.max_rows, "Make appends wait past this many");
    create.add_option("--max-deliveries", arguments_.max_deliveries,
                      "Set a row aside after this many takes");
    create.add_flag("--not-durable", arguments_.not_durable,
                    "Keep it out of checkpoints and the log");

    CLI::App& failed = add("failed", ShowFailed, "Print the first rows that were set aside");
    failed.add_option("-n,--count", arguments_.head_rows, "How many rows")
        ->check(CLI::NonNegativeNumber)
        ->capture_default_str();
    CLI::App& retry = add("retry", RetryFailed, "Offer rows again that were set aside");
    retry.add_option("ROW_KEY", arguments_.row_keys, "Only these rows");
    for (CLI::App* command : {&failed, &retry})
      command->add_option("--consumer", arguments_.consumer, "For whom, if there are several");

    add("delete", DeleteRows, "Remove rows")
        .add_option("ROW_KEY", arguments_.row_keys, "The rows")
        ->required();
    add("finish", FinishQueue, "Refuse further rows, so that takers end");
  }

  void AddTransfers() {
    CLI::App& put = AddOnName("put", Put, "Upload a safetensors file");
    AddInputFile(put);
    put.add_option("--ttl", arguments_.ttl, "Remove the name after this long, such as 5m");
    put.add_flag("--on-host", arguments_.host, "Keep the tensors in the server's host memory");
    put.add_flag("--not-durable", arguments_.not_durable,
                 "Keep it out of the log and of checkpoints");
    put.add_flag("--no-metadata", arguments_.drop_metadata,
                 "Drop the metadata in the file's header");

    CLI::App& get = AddOnView("get", Get, "Download to a safetensors file");
    get.add_option("FILE", arguments_.file, "The file to write, or - for standard output")
        ->required();
    get.add_option("--version", arguments_.weights_version,
                   "Of published weights, this version instead of the newest");

    Add("rm", Remove, "Remove names")
        .add_option("NAME", arguments_.names, "The tensordicts")
        ->required();
  }

  void AddQueries() {
    Add("ls", List, "List the names");
    AddOnName("versions", Versions, "List the versions of published weights");
    AddOnView("show", Show, "Show the tree of entries, or where a queue's consumers stand");
    AddOnView("head", Head, "Print the values of the first rows")
        .add_option("-n,--count", arguments_.head_rows, "How many rows")
        ->check(CLI::NonNegativeNumber)
        ->capture_default_str();
    CLI::App& keys = AddOnView("keys", Keys, "List keys");
    keys.add_flag("--nested", arguments_.nested, "Also those of nested tensordicts");
    keys.add_flag("--leaves", arguments_.leaves, "Only tensors and non-tensor data");
    keys.add_flag("--sort", arguments_.sort, "Sorted, instead of in insertion order");
  }

  void AddServerCommands() {
    Add("status", Status, "Show the server's state, its queues, and what holds its memory");
    Add("health", Health, "Fail unless the server is serving");
    Add("checkpoint", Checkpoint, "Save every name to the server's data folder");
    AddOnName("locate", Locate, "Say which of several servers a name belongs on");

    CLI::App& top = Add("top", Top, "Watch the servers' memory, rates, queues and slow calls");
    top.add_option("--interval", arguments_.interval, "The time between two reports")
        ->capture_default_str();
    top.add_option("-n,--count", arguments_.report_count, "End after this many reports")
        ->check(CLI::PositiveNumber);

    CLI::App& rebalance =
        Add("rebalance", Rebalance, "Move each name to the server of --address that it belongs on");
    rebalance.add_option("--from", arguments_.from,
                         "Servers to empty, with commas between; it may be the whole old list");
    rebalance.add_flag("--dry-run", arguments_.dry_run, "Only list the names that would move");
  }

  void AddOperations() {
    CLI::App& split = AddOnName("split-keys", SplitKeys, "Save sets of entries under new names");
    AddRepeated(split, "--part", arguments_.parts, "Moves KEY to the part NEW_NAME")
        .type_name("NEW_NAME=KEY")
        ->required();
    CLI::Option* rest = split.add_option("--rest", arguments_.save_as, "A name for the remainder");
    split.add_flag("--inplace", arguments_.inplace, "Leave only the remainder in NAME")
        ->excludes(rest);
    split.add_flag("--allow-missing", arguments_.allow_missing, "Skip keys that are missing");

    for (CLI::App* rename :
         {&AddOnName("unflatten-keys", UnflattenKeys,
                     "Nest the entries whose names hold a separator"),
          &AddOnName("flatten-keys", FlattenKeys, "Join nested keys into top-level names")}) {
      rename->add_option("--separator", arguments_.separator, "Between the names")
          ->capture_default_str();
      rename->add_option("--save-as", arguments_.save_as, "A name for the outcome");
      rename->add_flag("--inplace", arguments_.inplace, "Change NAME itself");
    }

    CLI::App& group = AddOnView("group-by", GroupBy, "Group the rows by the values of an entry");
    group.add_option("KEY", arguments_.key, "The entry")->required();
    group.add_option("--save-as", arguments_.save_as, "A name for the rows, group after group");
  }

  CLI::App app_{"Works with the tensordicts on a tdserve server.", "tdctl"};
  Arguments arguments_;
  Command command_ = nullptr;
};

}  // namespace
}  // namespace tdserve::cli

int main(int argc, char** argv) {
  try {
    return tdserve::cli::CommandLine().Run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "tdctl: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
