
/* Runs several versions of a program on one input. Usage: program MILLISECONDS MAX_BYTES INDEX...
   For each version it prints "<wait status> <length>\n" and then the output. This is C89, for any flags. */
#line 1 "driver"
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static void hf_codenet_run_version(int index, long milliseconds, long max_bytes, char **arguments)
{
    struct itimerval timer = {{0, 0}, {0, 0}};
    struct rlimit size;
    size.rlim_cur = size.rlim_max = max_bytes;
    setrlimit(RLIMIT_FSIZE, &size);
    timer.it_value.tv_sec = milliseconds / 1000;
    timer.it_value.tv_usec = milliseconds % 1000 * 1000;
    setitimer(ITIMER_PROF, &timer, 0);
    alarm(milliseconds / 250 + 1); /* for a version that sleeps */
    lseek(0, 0, SEEK_SET);
    arguments[1] = 0;
    if (freopen("output", "w", stdout))
        hf_codenet_versions[index](1, arguments);
    exit(0);
}

int main(int argument_count, char **arguments)
{
    long max_bytes = atol(arguments[2]);
    char *buffer = malloc(max_bytes);
    int position;
    for (position = 3; position < argument_count; position++) {
        int status = -1;
        unsigned long length = 0;
        FILE *output;
        remove("output");
        if (fork() == 0)
            hf_codenet_run_version(atoi(arguments[position]), atol(arguments[1]), max_bytes, arguments);
        wait(&status);
        if ((output = fopen("output", "r")) != 0) {
            length = fread(buffer, 1, max_bytes, output);
            fclose(output);
        }
        printf("%d %lu\n", status, length);
        fwrite(buffer, 1, length, stdout);
        fflush(stdout);
    }
    return 0;
}
