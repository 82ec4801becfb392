// SPDX-License-Identifier: MIT
// Writes an fmha-ref case file from a C++ harness. C++17, little-endian, standard library only.
// See docs/reference/formats.md.
//
//     fmha_ref::Dump dump("ck_tile:gfx942", fmha_ref::Pass::forward, scale);
//     dump.tensor("q", fmha_ref::Type::bf16, q, "bhsd", {batch, heads, seqlen_q, hdim});
//     ...
//     dump.write("case.safetensors");      // then: fmha-ref verify case.safetensors
//
// With Pass::backward, o and lse are inputs; with Pass::both they are checked too. In group mode, tensors have a batch
// extent of 1 or no b axis. dk and dv may have a slice for each query head. The d axis of a bias counts keys.
// Pointers are host pointers. A mistake throws std::invalid_argument, and a failed write std::runtime_error.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <initializer_list>
#include <locale>
#include <map>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace fmha_ref {

enum class Type { bf16, fp16, fp32, e4m3, e4m3fnuz, e8m0, e2m1, int32 };
enum class Pass { forward, backward, both };
enum class Mask { none, top_left, bottom_right }; // numbered as CK's mask_enum

// Extents, strides or lengths, from a braced list or a container of any integer types.
struct Sizes : std::vector<std::int64_t>
{
    struct Size
    {
        template <typename Integer>
        Size(Integer n) : value(static_cast<std::int64_t>(n))
        {
        }
        std::int64_t value;
    };

    Sizes() = default;
    Sizes(std::initializer_list<Size> sizes)
    {
        for(Size size : sizes)
            push_back(size.value);
    }
    template <typename Container, typename = typename Container::value_type>
    Sizes(const Container& sizes) : std::vector<std::int64_t>(sizes.begin(), sizes.end())
    {
    }
};

class Dump
{
    public:
    // `kernel` is a kernel spec, or empty to leave it to --kernel. `softmax_scale` is the scale itself, never 0.
    Dump(const std::string& kernel, Pass pass, float softmax_scale)
    {
        static const char* const passes[] = {"forward", "backward", "both"};
        set("format", "fmha-ref-case/1").set("pass", passes[static_cast<int>(pass)]).set("mask", "none");
        set("softmax_scale", decimal(softmax_scale));
        if(!kernel.empty())
            set("kernel", kernel);
    }

    // Any metadata of the case format, or provenance of your own.
    Dump& set(const std::string& key, const std::string& value)
    {
        metadata_[key] = value;
        return *this;
    }

    // The default window is causal; -1 is unbounded.
    Dump& mask(Mask alignment, int left = -1, int right = 0)
    {
        static const char* const names[] = {"none", "top_left", "bottom_right"};
        const auto index                 = static_cast<unsigned>(alignment);
        require(index < 3, "the mask must be none, top_left or bottom_right");
        metadata_.erase("window");
        if(alignment != Mask::none)
            set("window", std::to_string(left) + "," + std::to_string(right));
        return set("mask", names[index]);
    }

    Dump& dropout(float p, std::uint64_t seed, std::uint64_t offset)
    {
        set("dropout_seed", std::to_string(seed)).set("dropout_offset", std::to_string(offset));
        return set("dropout_p", decimal(p));
    }

    Dump& softcap(float cap) { return set("softcap", decimal(cap)); }
    Dump& deterministic(bool on) { return set("deterministic", on ? "true" : "false"); }

    // Group mode: batch + 1 physical starts and, where those leave gaps, each sequence's length.
    Dump& sequences(const Sizes& starts_q, const Sizes& starts_k, const Sizes& lengths_q = {}, const Sizes& lengths_k = {})
    {
        integers("cu_seqlens_q", starts_q).integers("cu_seqlens_k", starts_k);
        return integers("seqlens_q", lengths_q).integers("seqlens_k", lengths_k);
    }

    // Paged KV: a row of the table and a length for each sequence. The b axis of k and v then counts pages, and their s
    // axis slots. In group mode, give sequences() only starts_q. For MLA leave out v, and set("hdim_v", "512").
    Dump& pages(const Sizes& block_table, const Sizes& lengths_k)
    {
        const std::size_t batch = lengths_k.size();
        require(batch > 0 && block_table.size() % batch == 0, "block_table needs a row for each length");
        const std::vector<std::int32_t> table(block_table.begin(), block_table.end());
        tensor("block_table", Type::int32, table.data(), "bs", {batch, table.size() / batch});
        return integers("seqlens_k", lengths_k);
    }

    // Copies a tensor. `axes` names the axes of `extents` and `strides`: b(atch), s(eqlen), h(eads), d(im), as in
    // "bhsd", or "bhds" for a column-major V. Strides count elements; without them the tensor has no gaps.
    Dump& tensor(const std::string& name,
                 Type type,
                 const void* data,
                 const std::string& axes,
                 const Sizes& extents,
                 Sizes strides = {})
    {
        if(strides.empty())
            strides = dense_strides(extents);
        require(extents.size() == axes.size() && strides.size() == axes.size(),
                name + " needs one extent and one stride for each of " + axes);
        Tensor t{type, logical_axes(name), {}, {}, {}};
        std::size_t named = 0;
        for(char axis : t.axes)
        {
            const std::size_t at = axes.find(axis);
            const bool present   = at != std::string::npos;
            named += present;
            t.shape.push_back(present ? extents[at] : 1);
            t.strides.push_back(present ? strides[at] : 0);
            require(t.shape.back() >= 0 && t.strides.back() >= 0, name + " has a negative extent or stride");
        }
        require(named == axes.size(), name + " has the axes " + t.axes + ", each at most once, not " + axes);
        require(data != nullptr || count(t.shape) == 0, name + " is a null pointer");
        require(type != Type::e2m1 || count(t.shape) % 2 == 0, name + " does not fill whole bytes");
        gather(t, static_cast<const unsigned char*>(data));
        tensors_[name] = std::move(t);
        return *this;
    }

    // The same for a ck_tile::HostTensor, or anything else with data(), get_lengths() and get_strides().
    template <typename HostTensor>
    Dump& tensor(const std::string& name, Type type, const HostTensor& host, const std::string& axes)
    {
        return tensor(name, type, host.data(), axes, host.get_lengths(), host.get_strides());
    }

    // The file appears whole, or not at all.
    void write(const std::string& path) const
    {
        std::string header = make_header();
        header.append((8 - header.size() % 8) % 8, ' ');
        const std::uint64_t length = header.size();
        const std::string draft    = path + "." + std::to_string(std::random_device{}()) + ".part";
        std::ofstream file(draft, std::ios::binary);
        file.write(reinterpret_cast<const char*>(&length), sizeof length) << header;
        for(const auto* entry : widest_first())
            file.write(reinterpret_cast<const char*>(entry->second.bytes.data()),
                       static_cast<std::streamsize>(entry->second.bytes.size()));
        file.close();
        if(!file || std::rename(draft.c_str(), path.c_str()) != 0)
        {
            std::remove(draft.c_str());
            throw std::runtime_error("fmha_ref::Dump: cannot write " + path);
        }
    }

    private:
    struct Tensor
    {
        Type type;
        std::string axes; // logical order, which shape and strides follow
        Sizes shape, strides;
        std::vector<unsigned char> bytes;
    };
    using Entry = std::map<std::string, Tensor>::value_type;

    static void require(bool condition, const std::string& message)
    {
        if(!condition)
            throw std::invalid_argument("fmha_ref::Dump: " + message);
    }

    static std::string logical_axes(const std::string& name)
    {
        if(name == "lse" || name == "d")
            return "bhs";
        if(name == "bias" || name == "dbias")
            return "bhsd"; // d counts keys
        if(name == "alibi_slopes")
            return "bh";
        if(name == "block_table")
            return "bs";
        if(name == "sink" || name == "dsink")
            return "h";
        if(name.find("descale") != std::string::npos || name.find("seqlens") != std::string::npos)
            return "s";
        return "bshd";
    }

    static std::size_t bits(Type type)
    {
        static const std::size_t widths[] = {16, 16, 32, 8, 8, 8, 4, 32};
        return widths[static_cast<int>(type)];
    }

    static std::size_t count(const Sizes& shape)
    {
        std::size_t n = 1;
        for(std::int64_t extent : shape)
            n *= static_cast<std::size_t>(extent);
        return n;
    }

    static Sizes dense_strides(const Sizes& extents)
    {
        Sizes strides     = extents;
        std::int64_t step = 1;
        for(std::size_t axis = extents.size(); axis-- > 0; step *= extents[axis])
            strides[axis] = step;
        return strides;
    }

    // Into row-major logical order. 4-bit elements lie in pairs, the first in the low half.
    static void gather(Tensor& t, const unsigned char* data)
    {
        const std::size_t total = count(t.shape), width = bits(t.type) / 8;
        t.bytes.resize(total * bits(t.type) / 8);
        std::vector<std::int64_t> index(t.shape.size());
        std::int64_t offset = 0;
        for(std::size_t to = 0; to < total; ++to)
        {
            const auto from = static_cast<std::size_t>(offset);
            if(width)
                std::memcpy(&t.bytes[to * width], data + from * width, width);
            else
                t.bytes[to / 2] |= static_cast<unsigned char>((data[from / 2] >> from % 2 * 4 & 0xF) << to % 2 * 4);
            for(std::size_t axis = index.size(); axis-- > 0;)
            {
                offset += t.strides[axis];
                if(++index[axis] < t.shape[axis])
                    break;
                offset -= index[axis] * t.strides[axis];
                index[axis] = 0;
            }
        }
    }

    Dump& integers(const std::string& name, const Sizes& values)
    {
        const std::vector<std::int32_t> narrow(values.begin(), values.end());
        return values.empty() ? *this : tensor(name, Type::int32, narrow.data(), "s", {narrow.size()});
    }

    // Keeps every tensor aligned to its elements.
    std::vector<const Entry*> widest_first() const
    {
        std::vector<const Entry*> entries;
        for(const Entry& entry : tensors_)
            entries.push_back(&entry);
        std::stable_sort(entries.begin(), entries.end(), [](const Entry* a, const Entry* b) {
            return bits(a->second.type) > bits(b->second.type);
        });
        return entries;
    }

    static bool is_dense(const Tensor& t)
    {
        const Sizes dense = dense_strides(t.shape);
        for(std::size_t axis = 0; axis < dense.size(); ++axis)
            if(t.shape[axis] > 1 && t.strides[axis] != dense[axis])
                return false;
        return true;
    }

    std::string make_header() const
    {
        static const char* const tags[] = {"BF16", "F16", "F32", "F8_E4M3", "F8_E4M3FNUZ", "F8_E8M0", "F4", "I32"};
        std::string listing, memory;
        std::size_t end = 0;
        for(const Entry* entry : widest_first())
        {
            const auto& [name, t] = *entry;
            // Group mode has no batch axis, but for the slopes, and for a table of pages and its pools.
            const bool paged  = tensors_.count("block_table") && (name == "k" || name == "v" || name == "block_table");
            const bool packed = tensors_.count("cu_seqlens_q") && t.axes[0] == 'b' && t.axes != "bh" && !paged;
            require(!packed || t.shape[0] == 1, name + " must have a batch extent of 1 in group mode");
            listing += "," + quoted(name) + ":{\"dtype\":\"" + tags[static_cast<int>(t.type)] + "\",\"shape\":" +
                       list(t.shape, packed) + ",\"data_offsets\":" + list({end, end + t.bytes.size()}, 0) + "}";
            end += t.bytes.size();
            if(!is_dense(t))
                memory += "," + quoted(name) + ":{\"strides\":" + list(t.strides, packed) + "}";
        }
        auto metadata = metadata_;
        if(!memory.empty())
            metadata.emplace("memory", "{" + memory.substr(1) + "}");
        std::string pairs;
        for(const auto& [key, value] : metadata)
            pairs += "," + quoted(key) + ":" + quoted(value);
        return "{\"__metadata__\":{" + pairs.substr(1) + "}" + listing + "}";
    }

    static std::string list(const Sizes& values, std::size_t first)
    {
        std::string text = "[";
        for(std::size_t i = first; i < values.size(); ++i)
            text += (i > first ? "," : "") + std::to_string(values[i]);
        return text + "]";
    }

    static std::string quoted(const std::string& text)
    {
        std::string out = "\"";
        for(char c : text)
        {
            char escape[8];
            std::snprintf(escape, sizeof escape, "\\u%04x", static_cast<unsigned char>(c));
            const bool special = c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ';
            out += special ? std::string(escape) : std::string(1, c);
        }
        return out + "\"";
    }

    // Nine digits give the same float back, whatever the program's locale.
    static std::string decimal(float value)
    {
        std::ostringstream text;
        text.imbue(std::locale::classic());
        text.precision(9);
        text << value;
        return text.str();
    }

    std::map<std::string, std::string> metadata_;
    std::map<std::string, Tensor> tensors_;
};

} // namespace fmha_ref
