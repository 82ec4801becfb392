// Makes CK's forward runner write a case file for `fmha-ref verify`.
//
// Paste this into example/ck_tile/01_fmha/fmha_fwd_runner.hpp, after `lse_buf.FromDevice(lse_host.data());`.
// Run with -v=1, and with -pack_gqa=0 where the runner has that flag.
//
// Include "fmha_ref_dump.hpp" at the top of that file, and put your GPU in place of gfx942. These lines follow
// upstream's source (amd-aiter 0.1.7.post2.dev18, and rocm-libraries of 2026), but have not been built into it.

using fmha_ref::Type;
const Type type = data_type == "bf16" ? Type::bf16 : Type::fp16;
const std::string in = i_perm ? "bhsd" : "bshd", out = o_perm ? "bhsd" : "bshd";
fmha_ref::Dump dump("ck_tile:gfx942", fmha_ref::Pass::forward, scale_s);
dump.mask(static_cast<fmha_ref::Mask>(mask.type), mask.left, mask.right);
dump.softcap(logits_soft_cap).dropout(p_drop, drop_seed, drop_offset);
if(mode == mode_enum::group)
    dump.sequences(has_group_q_padding ? seqstart_q_with_padding_host : seqstart_q_host,
                   has_group_k_padding ? seqstart_k_with_padding_host : seqstart_k_host, seqlen_qs, seqlen_ks);
dump.tensor("q", type, q_host, in).tensor("k", type, k_host, in).tensor("v", type, v_host, in);
dump.tensor("o", type, o_host, out);
if(lse) dump.tensor("lse", Type::fp32, lse_host, "bhs");
if(bias.type == bias_enum::elementwise_bias) dump.tensor("bias", type, bias_host, in);
if(bias.type == bias_enum::alibi) dump.tensor("alibi_slopes", Type::fp32, alibi_slope_host, "bh");
dump.write("fwd.safetensors");

// For -prec=mxfp8, these lines replace those for q, k, v and o. V and its scales have their keys contiguous.
#if 0
const std::string keys_last = i_perm ? "bhds" : "bdhs";
dump.tensor("q", Type::e4m3, q_host, in).tensor("q_scale", Type::e8m0, q_descale_host, in);
dump.tensor("k", Type::e4m3, k_host, in).tensor("k_scale", Type::e8m0, k_descale_host, in);
dump.tensor("v", Type::e4m3, v_host, keys_last).tensor("o", Type::fp32, o_host, out);
auto blocks = v_descale_host.get_lengths(); // in batch mode, the runner allocates more than each sequence uses
if(mode == mode_enum::batch) blocks[3] = (shape_seqlen_k + 31) / 32;
dump.tensor("v_scale", Type::e8m0, v_descale_host.data(), keys_last, blocks, v_descale_host.get_strides());
#endif
