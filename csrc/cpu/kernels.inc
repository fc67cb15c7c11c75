// The kernels' declarations, included once in the namespace of each SIMD level.
// `shards` is how many parts the work is cut into, and the most threads that may run them.
// cdt_fast/ops/kernels.py says what each computes.

int lanes();

void matmul(int shards, Library library, int m, int n, int k, Matrix a, Matrix b, float* c,
            int64_t c_stride, bool add);

// Sizes are in floats. `saved` is for training alone, and `sums` is null for frozen weights.
int64_t packed_size(Trunk trunk);
int64_t saved_size(int shards, Trunk trunk, Pass pass);
int64_t sums_size(Trunk trunk);
void pack_trunk(int shards, Trunk trunk, float* packed);
void trunk_forward(int shards, Trunk trunk, Pass pass, float* packed, float* saved, float* out);
void trunk_backward(int shards, Trunk trunk, Pass pass, float* packed, float* saved,
                    const float* d_out, float* sums, float* d_steps, float* d_actions);
void unpack_gradients(int shards, Trunk trunk, float* sums);
void saved_hidden(int shards, Trunk trunk, Pass pass, float* saved, int layer, float* hidden);

void perceptron_forward(int shards, Perceptron net, int rows, const float* x, float* saved,
                        float* out);
void perceptron_backward(int shards, Perceptron net, int rows, const float* x, float* saved,
                         const float* d_out, float* d_x);

void embed_forward(int shards, Batch batch, const float* actions, const float* second_actions,
                   int kinds, int width, const float* matrix, const float* time, int time_rows,
                   const float* inner, const float* norm, Dropout dropout, float* features,
                   float* raw, float* stream, float* normed);
void embed_backward(int shards, int rows, int width, const float* raw, const float* stream,
                    Weight inner, Weight norm, Dropout dropout, const float* d_stream,
                    const float* d_normed, float* d_raw);
void time_backward(int shards, Batch batch, int sequences, int kinds, int width,
                   const float* d_raw, float* d_time, int time_rows);

void attention_forward(int shards, Attention io, const float* bias, Dropout dropout, float* mixed);
void attention_backward(int shards, Attention io, Weight bias, Dropout dropout,
                        const float* d_mixed, float* d_q, float* d_kv);

void relu_forward(int shards, int rows, int width, float* hidden, const float* bias);
void relu_backward(int shards, int rows, int width, const float* hidden, Weight bias,
                   float* d_hidden);

void add_norm_forward(int shards, int rows, int width, const float* stream, int64_t stream_stride,
                      const float* branch, const float* bias, const float* norm, Dropout dropout,
                      float* total, float* normed);
void add_norm_backward(int shards, int rows, int width, const float* total, Weight bias,
                       Weight norm, int first, int stride, Dropout dropout, const float* d_total,
                       const float* d_normed, float* d_stream, float* d_branch);

void action_forward(int shards, Batch batch, int width, const float* x, const float* weight,
                    const float* bias, Choices choices, float* actions, float* error);
void action_backward(int shards, Batch batch, int width, const float* x, Weight weight, Weight bias,
                     Choices choices, const float* actions, const float* d_actions,
                     const float* d_error, int64_t d_error_stride, float* d_x);
void reward_forward(int shards, Batch batch, int copies, bool fit, int width, const float* x,
                    const float* weight, const float* bias, float* rewards, float* shares);
void reward_backward(int shards, Batch batch, int copies, bool fit, int width, const float* x,
                     Weight weight, Weight bias, const float* rewards, const float* d_term,
                     int64_t term_stride, const float* d_hinges, int64_t hinge_stride, float* d_x);

void adamw(int shards, int64_t size, int64_t vector_size, float* values, float* grads,
           const float* partial_grads, float* means, float* variances, float learning_rate,
           float weight_decay, float clip, const int64_t* clock, const float* table,
           int64_t table_rows);
void update_alpha(const float* error, int count, float* dual, float threshold, float learning_rate,
                  float log_min, float log_max, const int64_t* clock, const float* table,
                  int64_t table_rows);
void add_up(const float* shares, int count, float* sum);
void count_step(float* steps, int64_t* clock);
