// The op table as JSON. Every string in it is an identifier, so none needs escaping.
#include <iomanip>
#include <sstream>

#include "core/op.h"
#include "trt_plugins/c_api.h"

namespace trt_plugins {
namespace {

void write(std::ostream& out, const char* text) { out << std::quoted(text); }
void write(std::ostream& out, const Kernel* kernel) { write(out, kernel->name); }
void write(std::ostream& out, const AttributeSpec& spec);
void write(std::ostream& out, const Port& port);
void write(std::ostream& out, const Op& op);

template <class Items>
void write_list(std::ostream& out, const char* key, const Items& items) {
  out << ',' << std::quoted(key) << ":[";
  for (const auto& item : items) write(out << (&item == items.data() ? "" : ","), item);
  out << ']';
}

void write(std::ostream& out, const AttributeSpec& spec) {
  constexpr const char* kKinds[] = {"int", "ints", "float", "string", "floats"};
  out << R"({"name":)" << std::quoted(spec.name) << R"(,"kind":)"
      << std::quoted(kKinds[static_cast<int>(spec.kind)]) << R"(,"least":)" << spec.least
      << R"(,"most":)" << spec.most << R"(,"since":)" << spec.since << R"(,"fallback":)";
  spec.fallback ? out << *spec.fallback : out << "null";
  write_list(out, "choices", spec.choices);
  out << '}';
}

void write(std::ostream& out, const Port& port) {
  constexpr const char* kRoles[] = {"features", "coordinates", "indices", "sums", "integers"};
  constexpr const char* kPresences[] = {"required", "optional", "variadic"};
  out << R"({"name":)" << std::quoted(port.name) << R"(,"least_rank":)" << port.least_rank
      << R"(,"most_rank":)" << port.most_rank << R"(,"role":)"
      << std::quoted(kRoles[static_cast<int>(port.role)]) << R"(,"presence":)"
      << std::quoted(kPresences[static_cast<int>(port.presence)]) << R"(,"follows_layout":)"
      << port.follows_layout << R"(,"since":)" << port.since << '}';
}

void write(std::ostream& out, const Op& op) {
  out << R"({"name":)" << std::quoted(op.name) << R"(,"deployed":)" << op.deployed
      << R"(,"version":)" << op.latest_version();
  write_list(out, "attributes", op.attributes);
  write_list(out, "inputs", op.inputs);
  write_list(out, "outputs", op.outputs);
  write_list(out, "cpu_kernels", op.cpu);
  write_list(out, "cuda_kernels", op.cuda);
  std::vector<const Kernel*> channels_last;
  for (const auto& kernels : {op.cpu, op.cuda})
    for (const Kernel* kernel : kernels)
      if (kernel->layout == Layout::ChannelsLast) channels_last.push_back(kernel);
  write_list(out, "channels_last_kernels", channels_last);
  out << '}';
}

std::string describe() {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << std::boolalpha << std::setprecision(15) << R"({"domain":)" << std::quoted(kDomain)
      << R"(,"plugin_version":)" << std::quoted(kFirstVersion);
  write_list(out, "ops", op_table());
  out << '}';
  return out.str();
}

}  // namespace
}  // namespace trt_plugins

const char* trt_plugins_describe() {
  static const std::string text = trt_plugins::describe();
  return text.c_str();
}
