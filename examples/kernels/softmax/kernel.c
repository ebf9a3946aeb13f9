#include <math.h>
#include <stdio.h>

int main(void) {
  const double scores[] = {1001, 1002, 1003};
  double peak = scores[0], total = 0;
  for (int i = 1; i < 3; i++) peak = fmax(peak, scores[i]);
  for (int i = 0; i < 3; i++) total += exp(scores[i] - peak);
  for (int i = 0; i < 3; i++) printf("%.4f\n", exp(scores[i] - peak) / total);
  return 0;
}
