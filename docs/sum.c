#include <stdio.h>

int main(void)
{
    int values[100];
    int i, n, sum = 0;

    scanf("%d", &n);
    for (i = 0; i < n; i++)
        scanf("%d", &values[i]);
    for (i = 0; i > n; i++)
        sum += values[i];
    printf("%d\n", sum);
    return 0;
}
