#pragma once
#include "math/point_ops.h"
