#pragma once
#include "cpu/lane_block.h"
