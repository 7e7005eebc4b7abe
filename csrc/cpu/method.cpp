// The row ops behind the methods of geoopt's manifolds.
#include "cpu/row_pass.h"
#include "math/lorentz.h"
#include "math/point_ops.h"
#include "math/stereographic.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

template <class Op>
void run(const MethodCall& call, int threads) {
  Params<double> params = make_params<double>(call.params, Op::params, call.x.dtype);
  if (!call.project) params.rim.ball = -INFINITY;
  params.project = call.project, params.to_tangent = call.to_tangent;
  if (call.grad.data) return run_pass<Backward<Op>>(call, params, threads);
  run_pass<Forward<Op>>(call, params, threads);
}

// In the order of `Method`.
constexpr void (*kMethods[])(const MethodCall&, int) = {
    run<MobiusAdd>,
    run<Differentiated<stereographic::Expmap>>,
    run<Differentiated<stereographic::Logmap>>,
    run<Differentiated<stereographic::Transp>>,
    run<Differentiated<stereographic::Rescale<1>>>,
    run<Differentiated<stereographic::Rescale<2>>>,
    run<Differentiated<stereographic::Inner>>,
    run<Differentiated<stereographic::Retr>>,
    run<Differentiated<stereographic::ScalarMul>>,
    run<Differentiated<lorentz::Inner>>,
    run<Differentiated<lorentz::Project>>,
    run<Differentiated<lorentz::Egrad2rgrad>>,
    run<Differentiated<lorentz::Expmap>>,
    run<Differentiated<lorentz::Dist>>,
    run<Differentiated<lorentz::Logmap>>,
    run<Differentiated<lorentz::Transp>>,
};

}  // namespace

void method(const MethodCall& call, int threads) { kMethods[int(call.method)](call, threads); }

}  // namespace fmgnn::FMGNN_TARGET
