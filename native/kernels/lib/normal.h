// The standard normal distribution, for the exact GELU. Metal has no erf.
#pragma once

#include "pack.h"

struct Normal {
  real cdf;
  real density;
};

// The tail beyond |z| is exp(-z^2 / 2) * t * p(2 * t - 1), with t = 4 / (4 + |z|). The polynomial
// interpolates at Chebyshev's points, with a relative error of 1e-7, or 1e-14 for float64.
INLINE Normal standard_normal(real z) {
  const real t = fast::divide(real(4), 4 + fabs(z));
  const real u = fma(t, real(2), real(-1));
  real p;
  if (sizeof(real) == 4) {
    p = real(4.0654079e-05);
    p = fma(p, u, real(3.23350308e-05));
    p = fma(p, u, real(-0.00039393802));
    p = fma(p, u, real(-0.000869049115));
    p = fma(p, u, real(0.00188031388));
    p = fma(p, u, real(0.0150988284));
    p = fma(p, u, real(0.0466310461));
    p = fma(p, u, real(0.0967843899));
    p = fma(p, u, real(0.151974149));
    p = fma(p, u, real(0.188821282));
  } else {
    p = real(1.5672032286543583e-09);
    p = fma(p, u, real(-3.2772394922064035e-09));
    p = fma(p, u, real(-1.3572599260148918e-08));
    p = fma(p, u, real(3.7070887715045522e-08));
    p = fma(p, u, real(5.755795093706158e-08));
    p = fma(p, u, real(-2.5255323808822146e-07));
    p = fma(p, u, real(-1.4872011688387835e-07));
    p = fma(p, u, real(1.4776505374660427e-06));
    p = fma(p, u, real(1.744587712137196e-07));
    p = fma(p, u, real(-8.7849884404226738e-06));
    p = fma(p, u, real(-4.7542678949962552e-07));
    p = fma(p, u, real(5.7773381091339235e-05));
    p = fma(p, u, real(3.3335723690176773e-05));
    p = fma(p, u, real(-0.00040770455279482115));
    p = fma(p, u, real(-0.00086992304740211401));
    p = fma(p, u, real(0.0018850472358860912));
    p = fma(p, u, real(0.015099143719911575));
    p = fma(p, u, real(0.046630464490160367));
    p = fma(p, u, real(0.096784350185621315));
    p = fma(p, u, real(0.15197416049296986));
    p = fma(p, u, real(0.18882128260393766));
  }
  const real gaussian = exp_nonpositive(real(-0.5) * z * z);
  const real tail = gaussian * (t * p);
  return Normal{z < 0 ? tail : 1 - tail, gaussian * real(0.3989422804014327)};
}
