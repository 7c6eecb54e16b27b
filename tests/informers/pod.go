package main

import (
	"fmt"
	"log"
	"net/http"
	"slices"

	corev1 "k8s.io/api/core/v1"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
)

// inCluster is an unmodified in-cluster client. It serves over HTTP where it found the API server,
// and the names of the ConfigMaps in its informer.
func inCluster(address string) {
	config := must(rest.InClusterConfig())
	store := inform(must(typed.NewForConfig(config)).ConfigMaps("default"), &corev1.ConfigMap{}, "")
	log.Fatal(http.ListenAndServe(address, http.HandlerFunc(func(reply http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(reply, config.Host, " ", slices.Sorted(slices.Values(store.ListKeys())))
	})))
}
