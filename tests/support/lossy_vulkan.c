/* A Vulkan driver that forwards to the one in REAL_DRIVER, and loses its device while the variable LOSE_DEVICE is set.
   Its value says when: "now", or "working" for while the next submission is waited for. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_LOST = -4 };
typedef void *(*Lookup)(void *, const char *);
static Lookup real_lookup;
static int (*real_submit)(void *, uint32_t, void *, uint64_t);
static int (*real_value)(void *, uint64_t, uint64_t *);
static int (*real_wait)(void *, void *, uint64_t);
static int (*real_create)(void *, void *, void *, void **);
static void *newest, *lost;
static uint64_t reached;
static int hangs;

static int is(const char *when) { return getenv("LOSE_DEVICE") && !strcmp(getenv("LOSE_DEVICE"), when); }

static int is_lost(void *device) {
    if (is("now")) lost = newest;
    return device == lost;
}

static int submit(void *queue, uint32_t count, void *work, uint64_t fence) {
    if (is_lost(newest)) return DEVICE_LOST;
    hangs = is("working");
    return real_submit(queue, count, work, fence);
}

static int value(void *device, uint64_t semaphore, uint64_t *result) {
    if (is_lost(device)) return DEVICE_LOST;
    /* Work that hangs is first seen as unfinished. */
    int status = hangs ? 0 : real_value(device, semaphore, &reached);
    if (hangs) lost = device, hangs = 0;
    *result = reached;
    return status;
}

static int await(void *device, void *semaphores, uint64_t timeout) {
    int result = real_wait(device, semaphores, timeout);
    return is_lost(device) ? DEVICE_LOST : result;
}

static int create(void *adapter, void *settings, void *allocator, void **device) {
    int result = real_create(adapter, settings, allocator, device);
    newest = *device;
    if (lost == newest) lost = NULL;
    return result;
}

#define REPLACE(prefix, real, own) \
    if (found && !strncmp(name, prefix, strlen(prefix)) && name[strlen(prefix)] != '2') return real = found, own

static void *lookup(void *device, const char *name) {
    void *found = real_lookup(device, name);
    REPLACE("vkQueueSubmit", real_submit, submit);
    REPLACE("vkGetSemaphoreCounterValue", real_value, value);
    REPLACE("vkWaitSemaphores", real_wait, await);
    return found;
}

static void *real(const char *name) { return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name); }

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((int (*)(uint32_t *))real(__func__))(version);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *found = ((Lookup)real(__func__))(instance, name);
    REPLACE("vkGetDeviceProcAddr", real_lookup, lookup);
    REPLACE("vkCreateDevice", real_create, create);
    return found;
}
