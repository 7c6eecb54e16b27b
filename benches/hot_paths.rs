use criterion::{Criterion, criterion_group, criterion_main};

fn hot_paths(criterion: &mut Criterion) {
    poolhub::hot_paths::each(|name, work| _ = criterion.bench_function(name, |bencher| bencher.iter(work)));
}

criterion_group!(benches, hot_paths);
criterion_main!(benches);
