// Makes CK's backward runner write a case file for `fmha-ref verify`.
//
// Paste this into example/ck_tile/01_fmha/fmha_bwd_runner.hpp, after `dbias_buf.FromDevice(dbias_host.data());`.
// There o_host and lse_host hold the CPU reference's values, which are what the kernel read.
//
// Include "fmha_ref_dump.hpp" at the top of that file, and put your GPU in place of gfx942. These lines follow
// upstream's source (amd-aiter 0.1.7.post2.dev18, and rocm-libraries of 2026), but have not been built into it.

using fmha_ref::Type;
const Type type = data_type == "bf16" ? Type::bf16 : Type::fp16;
const std::string in = i_perm ? "bhsd" : "bshd", out = o_perm ? "bhsd" : "bshd";
fmha_ref::Dump dump("ck_tile:gfx942,bf16_cast=nearest_even", fmha_ref::Pass::backward, scale);
dump.mask(static_cast<fmha_ref::Mask>(mask.type), mask.left, mask.right);
dump.deterministic(deterministic).dropout(p_drop, drop_seed, drop_offset);
if(mode == mode_enum::group) dump.sequences(seqstart_q_host, seqstart_k_host, seqlen_qs, seqlen_ks);
d_buf.FromDevice(d_host.data());
dump.tensor("q", type, q_host, in).tensor("k", type, k_host, in).tensor("v", type, v_host, in);
dump.tensor("o", type, o_host, out).tensor("do", type, do_host, out);
dump.tensor("lse", Type::fp32, lse_host, "bhs").tensor("d", Type::fp32, d_host, "bhs");
dump.tensor("dq", type, dq_host, in).tensor("dk", type, dk_host, in).tensor("dv", type, dv_host, in);
if(bias.type == bias_enum::elementwise_bias) // one matrix for all, and a dbias for each
    dump.tensor("bias", type, bias_host.data(), "bhsd", {shape_batch, nhead, shape_seqlen_q, max_seqlen_k}, {0, 0, max_seqlen_k, 1});
if(use_dbias) dump.tensor("dbias", type, dbias_host, in);
if(bias.type == bias_enum::alibi) dump.tensor("alibi_slopes", Type::fp32, alibi_slope_host, "bh");
dump.write("bwd.safetensors");
