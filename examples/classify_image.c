// Prints the three likeliest classes of an image, with a compiled ResNet-18 and without Python.
// The image is a binary PPM of the size that the program takes. docs/c-library.md builds and runs
// it.
#include <stdio.h>
#include <stdlib.h>

#include <xgraph.h>

static void require(bool holds, const char *problem) {
  if (holds) return;
  fprintf(stderr, "%s\n", problem);
  exit(1);
}

static void check(xgraph_status status) { require(status == XGRAPH_OK, xgraph_error()); }

// RGB bytes [1, height, width, 3].
static xgraph_tensor read_image(const char *path) {
  FILE *file = fopen(path, "rb");
  require(file, "cannot open the image");
  int width, height;
  require(fscanf(file, "P6 %4d %4d 255%*c", &width, &height) == 2 && width > 0 && height > 0,
          "the image is not a binary PPM");
  xgraph_tensor image = {.dtype = XGRAPH_UINT8, .rank = 4, .shape = {1, height, width, 3}};
  image.size = (size_t)height * (size_t)width * 3;
  image.data = malloc(image.size);
  require(image.data && fread(image.data, image.size, 1, file), "cannot read the image");
  fclose(file);
  return image;
}

int main(int count, char **arguments) {
  require(count == 3, "usage: classify_image PROGRAM.xgp IMAGE.ppm");
  xgraph_program *program;
  check(xgraph_load(arguments[1], NULL, &program));

  xgraph_tensor image = read_image(arguments[2]), output = {0};
  check(xgraph_run(program, NULL, &image, 1, &output, 1));

  require(output.dtype == XGRAPH_FLOAT32 && output.rank == 2, "the program is no classifier");
  float *probabilities = output.data;
  for (int place = 0; place < 3 && place < output.shape[1]; place++) {
    int best = 0;
    for (int i = 1; i < output.shape[1]; i++)
      if (probabilities[i] > probabilities[best]) best = i;
    printf("class %d: %.1f%%\n", best, 100 * probabilities[best]);
    probabilities[best] = -1;
  }

  free(image.data);
  xgraph_free_tensor(&output);
  xgraph_free(program);
  return 0;
}
