#include "bindings/python/operands.h"

#include "bindings/python/arguments.h"
#include "bindings/python/errors.h"

namespace tutti::python {

Buffer Operands::add(nb::handle array, const ArrayName& name, Access access, StreamView stream) {
  const Array& added = arrays_.emplace_back(array, name, access, stream);
  const Element::Kind kind = added.element().kind;
  if (op_ && kind == Element::Kind::opaque)
    throw_invalid("{} is of {}, which tutti can move but not reduce", name,
                  added.describe_element());
  if (op_ && kind == Element::Kind::complex && op_ != Op::sum && op_ != Op::avg) {
    throw_invalid("op is {}, but {} is of {}, which has only sum and avg", tutti::name(*op_), name,
                  added.describe_element());
  }
  return added.buffer();
}

InOut Operands::add_pair(nb::handle array, nb::handle out) {
  const Buffer unused(nullptr, 0, DataType::u8);
  if (!array) return {unused, add(out, "out", Access::write)};
  if (!out) return {add(array, "array", Access::read), unused};
  if (array.is(out)) {
    const Buffer both = add(array, "array", Access::write);
    return {both, both};
  }
  const InOut buffers{add(array, "array", Access::read), add(out, "out", Access::write)};
  require_one_element();
  return buffers;
}

void Operands::require_one_element() const {
  for (const Array& array : arrays_) {
    if (array.has_same_element(arrays_.front())) continue;
    throw_invalid("the arrays must have one type, but are of {} and {}",
                  arrays_.front().describe_element(), array.describe_element());
  }
}

bool Operands::are_empty_on_device() const {
  const auto is_empty_on_device = [](const Array& array) {
    return array.location().is_device() && array.buffer().count() == 0;
  };
  return !arrays_.empty() && std::all_of(arrays_.begin(), arrays_.end(), is_empty_on_device);
}

std::vector<size_t> Operands::to_counts(nb::handle counts, std::string_view name) const {
  const nb::tuple items = to_tuple(counts, name);
  std::vector<size_t> result;
  result.reserve(items.size());
  for (const nb::handle item : items) {
    if (__builtin_mul_overflow(to_size(item, "a count"), units(), &result.emplace_back()))
      throw_invalid("a count is out of range");
  }
  return result;
}

void Operands::keep_if_used(const std::shared_ptr<Registration>& registration) {
  const RegisteredMemory& memory = registration->memory();
  const auto uses_it = [&](const Array& array) {
    // An empty buffer at either end counts as inside, too.
    const auto begin = reinterpret_cast<uintptr_t>(memory.data());
    return reinterpret_cast<uintptr_t>(array.buffer().data()) - begin <= memory.bytes();
  };
  if (std::any_of(arrays_.begin(), arrays_.end(), uses_it)) registrations_.push_back(registration);
}

}  // namespace tutti::python
