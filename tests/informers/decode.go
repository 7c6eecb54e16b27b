package main

import (
	"encoding/json"
	"io"
	"os"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
)

// decode prints as JSON the object or list on standard input, in whichever encoding it is.
func decode() {
	scheme := runtime.NewScheme()
	must(0, corev1.AddToScheme(scheme))
	must(0, discoveryv1.AddToScheme(scheme))
	object, _, err := serializer.NewCodecFactory(scheme).UniversalDeserializer().Decode(must(io.ReadAll(os.Stdin)), nil, nil)
	must(0, json.NewEncoder(os.Stdout).Encode(must(object, err)))
}
