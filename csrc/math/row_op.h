#pragma once
#include "math/skeleton.h"
