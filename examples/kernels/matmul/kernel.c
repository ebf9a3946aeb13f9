#include <stdio.h>

int main(void) {
  const int a[2][3] = {{1, 2, 3}, {4, 5, 6}};
  const int b[3][2] = {{7, 8}, {9, 10}, {11, 12}};
  for (int row = 0; row < 2; row++)
    for (int column = 0; column < 2; column++) {
      int sum = 0;
      for (int k = 0; k < 3; k++) sum += a[row][k] * b[k][column];
      printf("%d\n", sum);
    }
  return 0;
}
