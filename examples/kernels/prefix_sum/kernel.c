#include <stdio.h>

int main(void) {
  int values[] = {3, 1, 4, 1, 5};
  for (int stride = 1; stride < 5; stride *= 2)
    for (int i = 4; i >= stride; i--) values[i] += values[i - stride];
  for (int i = 0; i < 5; i++) printf("%d\n", values[i]);
  return 0;
}
