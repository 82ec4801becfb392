// A harness for the tests: reads a raw export, lays its tensors out as CK's runners do, and dumps them again.
// usage: harness FOLDER OUT

#include "fmha_ref_dump.hpp"

#include <iostream>
#include <iterator>

using fmha_ref::Type;

// What the header needs of ck_tile::HostTensor.
struct HostTensor
{
    std::vector<unsigned char> bytes;
    std::vector<std::size_t> lengths, strides;
    const unsigned char* data() const { return bytes.data(); }
    const std::vector<std::size_t>& get_lengths() const { return lengths; }
    const std::vector<std::size_t>& get_strides() const { return strides; }
};

// From [b, s, h, d] without gaps to [b, h, s, d] with 8 unused elements after each row.
HostTensor heads_first(const std::vector<unsigned char>& from, const std::vector<std::size_t>& n, std::size_t bits)
{
    const std::size_t row = n[3] + 8;
    HostTensor to{{}, {n[0], n[2], n[1], n[3]}, {n[2] * n[1] * row, n[1] * row, row, 1}};
    to.bytes.assign(n[0] * to.strides[0] * bits / 8, 0xFF);
    for(std::size_t i = 0; i < n[0] * n[1] * n[2]; ++i)
    {
        const std::size_t b = i / (n[1] * n[2]), s = i / n[2] % n[1], h = i % n[2];
        const std::size_t at = b * to.strides[0] + h * to.strides[1] + s * row;
        std::memcpy(&to.bytes[at * bits / 8], &from[i * n[3] * bits / 8], n[3] * bits / 8);
    }
    return to;
}

int main(int, char** argv)
try
{
    const std::string folder = argv[1];
    const std::map<std::string, std::pair<Type, std::size_t>> types = {
        {"BF16", {Type::bf16, 16}}, {"F16", {Type::fp16, 16}}, {"F32", {Type::fp32, 32}}, {"F4", {Type::e2m1, 4}},
        {"F8_E4M3", {Type::e4m3, 8}}, {"F8_E8M0", {Type::e8m0, 8}}, {"I32", {Type::int32, 32}}};
    std::ifstream manifest(folder + "/manifest.txt");
    std::map<std::string, std::string> option{{"dropout_p", "0"}, {"dropout_seed", "0"}, {"window", "-1,0"}};
    std::vector<std::string> tensor_lines;
    for(std::string key, rest; manifest >> key >> std::ws && std::getline(manifest, rest);)
        key == "tensor" ? tensor_lines.push_back(rest) : void(option[key] = rest);

    const auto pass = option["pass"] == "forward" ? fmha_ref::Pass::forward
                      : option["pass"] == "both"  ? fmha_ref::Pass::both
                                                  : fmha_ref::Pass::backward;
    fmha_ref::Dump dump(option["kernel"], pass, std::stof(option["softmax_scale"]));
    const int mask = option["mask"] == "none" ? 0 : option["mask"] == "top_left" ? 1 : 2;
    const std::string window = option["window"];
    dump.mask(static_cast<fmha_ref::Mask>(mask), std::stoi(window), std::stoi(window.substr(window.find(',') + 1)));
    dump.dropout(std::stof(option["dropout_p"]), std::stoull(option["dropout_seed"]), 0);
    dump.set("notes", "a \"quoted\\\" word\n");

    std::map<std::string, std::vector<std::int32_t>> lengths;
    for(const std::string& line : tensor_lines)
    {
        std::istringstream words(line);
        std::string name, tag, digest;
        std::size_t rank;
        words >> name >> tag >> digest >> rank;
        std::vector<std::size_t> shape{std::istream_iterator<std::size_t>(words), {}};
        std::ifstream file(folder + "/" + name + ".bin", std::ios::binary);
        const std::vector<unsigned char> bytes{std::istreambuf_iterator<char>(file), {}};
        const auto [type, bits] = types.at(tag);
        if(type == Type::int32)
        {
            lengths[name].resize(bytes.size() / 4);
            std::memcpy(lengths[name].data(), bytes.data(), bytes.size());
        }
        else if(name == "lse" || name == "d")
            dump.tensor(name, type, bytes.data(), rank == 3 ? "bhs" : "hs", shape);
        else if(name == "alibi_slopes")
            dump.tensor(name, type, bytes.data(), "bh", {shape[0], static_cast<int>(shape[1])});
        else
        {
            shape.insert(shape.begin(), 4 - rank, 1);
            dump.tensor(name, type, heads_first(bytes, shape, bits), "bhsd");
        }
    }
    if(!lengths.empty())
        dump.sequences(lengths["cu_seqlens_q"], lengths["cu_seqlens_k"], lengths["seqlens_q"], lengths["seqlens_k"]);
    if(lengths.count("block_table"))
        dump.pages(lengths["block_table"], lengths["seqlens_k"]);
    if(option.count("hdim_v"))
        dump.set("hdim_v", option["hdim_v"]);
    dump.write(argv[2]);
}
catch(const std::exception& error)
{
    std::cerr << error.what();
    return 1;
}
