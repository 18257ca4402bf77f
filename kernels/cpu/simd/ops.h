/* ops.h: the parts of a gl_device that depend on the instruction set. */
#ifndef GL_KERNELS_CPU_SIMD_OPS_H
#define GL_KERNELS_CPU_SIMD_OPS_H
#include "kernels/cpu/simd/matrix.h"

size_t GL_PATH(matrix_bytes)(gl_device *, const gl_matrix *);
void GL_PATH(pack_rows)(gl_device *, const gl_matrix *, uint32_t group, uint32_t first_row,
                        uint32_t rows, const void *values);
void GL_PATH(write_rows)(gl_device *, const gl_matrix *, uint32_t group, uint32_t first_row,
                         uint32_t rows, const void *staged);
void GL_PATH(randomize)(gl_device *, void *to, gl_dtype, size_t count, uint64_t key, uint64_t first,
                        float bound);
void GL_PATH(randomize_matrix)(gl_device *, const gl_matrix *, uint32_t group, uint64_t key,
                               float bound);

void GL_PATH(gather)(gl_device *, gl_stream, const gl_gather_op *);
void GL_PATH(norm)(gl_device *, gl_stream, const gl_norm_op *);
void GL_PATH(matmul)(gl_device *, gl_stream, const gl_matmul_op *);
void GL_PATH(mla_store)(gl_device *, gl_stream, const gl_mla_store_op *);
void GL_PATH(mla_attend)(gl_device *, gl_stream, const gl_mla_attend_op *);
void GL_PATH(activate)(gl_device *, gl_stream, const gl_activate_op *);
void GL_PATH(gqa_store)(gl_device *, gl_stream, const gl_gqa_store_op *);
void GL_PATH(gqa_select)(gl_device *, gl_stream, const gl_gqa_select_op *);
void GL_PATH(gqa_attend)(gl_device *, gl_stream, const gl_gqa_attend_op *);
void GL_PATH(convolve)(gl_device *, gl_stream, const gl_convolve_op *);
void GL_PATH(delta)(gl_device *, gl_stream, const gl_delta_op *);
void GL_PATH(residual_norm)(gl_device *, gl_stream, const gl_residual_norm_op *);
void GL_PATH(residual_mix)(gl_device *, gl_stream, const gl_residual_mix_op *);
void GL_PATH(residual_gate)(gl_device *, gl_stream, const gl_residual_gate_op *);
void GL_PATH(route)(gl_device *, gl_stream, const gl_route_op *);
void GL_PATH(experts)(gl_device *, gl_stream, const gl_experts_op *);
void GL_PATH(combine)(gl_device *, gl_stream, const gl_combine_op *);
void GL_PATH(sample)(gl_device *, gl_stream, const gl_sample_op *);
void GL_PATH(layer_norm)(gl_device *, gl_stream, const gl_layer_norm_op *);
void GL_PATH(glu_convolve)(gl_device *, gl_stream, const gl_glu_convolve_op *);
void GL_PATH(sinusoids)(gl_device *, gl_stream, const gl_sinusoids_op *);
void GL_PATH(relative_attend)(gl_device *, gl_stream, const gl_relative_attend_op *);
void GL_PATH(subsample_conv)(gl_device *, gl_stream, const gl_subsample_conv_op *);
void GL_PATH(flatten)(gl_device *, gl_stream, const gl_flatten_op *);
void GL_PATH(best_token)(gl_device *, gl_stream, const gl_best_token_op *);
void GL_PATH(lstm)(gl_device *, gl_stream, const gl_lstm_op *);
void GL_PATH(tdt_join)(gl_device *, gl_stream, const gl_tdt_join_op *);
void GL_PATH(tdt_advance)(gl_device *, gl_stream, const gl_tdt_advance_op *);

/* The bytes of scratch memory that each operation needs. */
size_t GL_PATH(mla_attend_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(gqa_store_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(gqa_select_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(gqa_attend_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(delta_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(route_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(experts_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(sample_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(relative_attend_scratch)(const gl_cpu *, const gl_work_limits *);
size_t GL_PATH(glu_convolve_scratch)(const gl_cpu *, const gl_work_limits *);

#endif
