// Command informers runs real client-go informers against a server. For each line on standard
// input it prints their stores as one line of JSON: informer, then key, then "uid resourceVersion".
// It exits with an error if an object ever goes back in time. In place of the server, the
// first argument may name another of its jobs: see main.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

type client[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func version(object any) uint64 {
	return must(strconv.ParseUint(must(meta.Accessor(object)).GetResourceVersion(), 10, 64))
}

func inform[List runtime.Object](source client[List], example runtime.Object, selector string) cache.Store {
	informer := cache.NewSharedIndexInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.LabelSelector = selector
			return source.List(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector = selector
			return source.Watch(ctx, options)
		},
	}, example, 0, nil)
	must(informer.AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: func(old, new any) {
		if version(new) < version(old) {
			log.Fatalf("%s went back from %d to %d", must(cache.MetaNamespaceKeyFunc(new)), version(old), version(new))
		}
	}}))
	go informer.RunWithContext(context.Background())
	return informer.GetStore()
}

func main() {
	switch os.Args[1] {
	case "decode":
		decode()
	case "campaign":
		campaign(os.Args[2], os.Args[3], os.Args[4], os.Args[5])
	case "elect":
		elect(os.Args[2], os.Args[3], os.Args[4], os.Args[5])
	case "add-on":
		addOn(os.Args[2], os.Args[3], os.Args[4], os.Args[5:])
	case "in-cluster":
		inCluster(os.Args[2])
	default:
		report()
	}
}

func report() {
	config := &rest.Config{Host: os.Args[1], QPS: -1}
	core := must(typed.NewForConfig(config))
	whole, partial := must(dynamic.NewForConfig(config)), must(metadata.NewForConfig(config))
	services := corev1.SchemeGroupVersion.WithResource("services")
	widgets := schema.GroupVersionResource{Group: "example.test", Version: "v1", Resource: "widgets"}
	stores := map[string]cache.Store{
		"typed services":      inform(core.Services(""), &corev1.Service{}, ""),
		"typed red services":  inform(core.Services("default"), &corev1.Service{}, "colour=red"),
		"typed configmaps":    inform(core.ConfigMaps("default"), &corev1.ConfigMap{}, ""),
		"dynamic services":    inform(whole.Resource(services), &unstructured.Unstructured{}, ""),
		"dynamic red widgets": inform(whole.Resource(widgets), &unstructured.Unstructured{}, "colour=red"),
		"metadata services":   inform(partial.Resource(services), &metav1.PartialObjectMetadata{}, ""),
		"metadata widgets":    inform(partial.Resource(widgets), &metav1.PartialObjectMetadata{}, ""),
	}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		report := map[string]map[string]string{}
		for name, store := range stores {
			report[name] = map[string]string{}
			for _, item := range store.List() {
				object := must(meta.Accessor(item))
				report[name][object.GetName()] = fmt.Sprint(object.GetUID(), " ", object.GetResourceVersion())
			}
		}
		fmt.Println(string(must(json.Marshal(report))))
	}
}
