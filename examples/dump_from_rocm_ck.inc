// Makes rocm_ck's runner, examples/06_rocm_ck_fmha_bwd/main.cpp, write a case file for `fmha-ref verify`.
//
// The runner launches dqdkdv alone, with an LSE and a D from its CPU reference, and keeps no O. fmha-ref's backward
// begins with dot_do_o, so first make the runner do the same: keep the reference's O in a buffer dev_O of the kernel's
// type, and fill dev_D by launching the ograd_dot_o variant on it, as runOGradDotOBatch does.
//
// Then paste this into runDqDkDvBatchVariant, after launchArgs. For a _cmask variant add
// `dump.mask(fmha_ref::Mask::top_left)`, and for _cmask_br use bottom_right.
//
// Include "fmha_ref_dump.hpp" at the top of that file, and put your GPU in place of gfx942. These lines follow
// upstream's source (amd-aiter 0.1.7.post2.dev18, and rocm-libraries of 2026), but have not been built into it.

using fmha_ref::Type;
const Type type = dtype == rocm_ck::DataType::BF16 ? Type::bf16 : Type::fp16;
fmha_ref::Dump dump(std::string("rocm_ck:gfx942,variant=") + variant.name, fmha_ref::Pass::backward, scale);
const auto add = [&](const char* name, Type t, const void* device, int rows, int columns) {
    std::vector<char> host(size_t(batch) * nhead * rows * std::max(columns, 1) * (t == Type::fp32 ? 4 : 2));
    HIP_CHECK(hipMemcpy(host.data(), device, host.size(), hipMemcpyDeviceToHost));
    if(columns) dump.tensor(name, t, host.data(), "bhsd", {batch, nhead, rows, columns});
    else dump.tensor(name, t, host.data(), "bhs", {batch, nhead, rows});
};
add("q", type, dev_Q, seqlen_q, hdim_q), add("k", type, dev_K, seqlen_k, hdim_q), add("v", type, dev_V, seqlen_k, hdim_v);
add("o", type, dev_O, seqlen_q, hdim_v), add("do", type, dev_dO, seqlen_q, hdim_v);
add("lse", Type::fp32, dev_LSE, seqlen_q, 0), add("d", Type::fp32, dev_D, seqlen_q, 0);
add("dk", type, dev_dK, seqlen_k, hdim_q), add("dv", type, dev_dV, seqlen_k, hdim_v);
if(!variant.spec.is_deterministic) add("dq_acc", Type::fp32, dev_dQ_acc, seqlen_q, hdim_q);
dump.deterministic(variant.spec.is_deterministic).write(std::string(variant.name) + ".safetensors");
