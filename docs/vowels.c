#include <stdio.h>
#include <string.h>

/* Count the vowels in a word. It has two errors. */
int main(void)
{
    char word[100];
    int i, count = 0;

    scanf("%s", word);
    for (i = 0, i < strlen(word); i++) {
        if (word[i] == 'a' || word[i] == 'e' || word[i] == "i")
            count++;
    }
    printf("%d\n", count);
    return 0;
}
