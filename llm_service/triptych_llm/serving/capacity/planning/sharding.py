"""How the layers divide their modules among ranks, by the ends of the modules' names. It needs no torch.

Other linear modules, and tables, are divided by their rows.
"""

HEAD_PARALLEL = (".q_proj", ".k_proj", ".v_proj")
ROW_PARALLEL = (".o_proj", ".out_proj", ".down_proj", ".fc2")
ROUTERS = (".mlp.gate", ".router.proj")
REPLICATED = (
    *ROUTERS,
    ".shared_expert_gate",
    ".per_layer_model_projection",
    ".per_layer_input_gate",
    ".per_layer_projection",
)
