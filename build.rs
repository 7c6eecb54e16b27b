//! Has the linker put the code that a hub runs side by side, so that the rest stays out of memory.

use std::{env, error::Error, path::PathBuf, process::Command};

const SCRIPT: &str = "packaging/code-order.ld";

/// Where rustup has Rust's own lld. GNU ld would take many minutes over the script's patterns.
fn lld_directory() -> Result<PathBuf, Box<dyn Error>> {
    let sysroot = Command::new(env::var("RUSTC")?).arg("--print=sysroot").output()?.stdout;
    Ok([str::from_utf8(&sysroot)?.trim_end(), "lib/rustlib", &env::var("HOST")?, "bin/gcc-ld"].iter().collect())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SCRIPT}");
    if env::var("PROFILE")? != "release" {
        return Ok(());
    }
    let lld = lld_directory()?;
    if !lld.exists() || !env::var("CARGO_ENCODED_RUSTFLAGS")?.contains("symbol-mangling-version=v0") {
        println!("cargo::warning=the hub will take more memory without rustup's lld and -Csymbol-mangling-version=v0");
        return Ok(());
    }
    let script = format!("-T{}/{SCRIPT}", env::var("CARGO_MANIFEST_DIR")?);
    for argument in [&format!("-B{}", lld.display()), "-fuse-ld=lld", &script] {
        println!("cargo::rustc-link-arg-bin=poolhub={argument}");
    }
    Ok(())
}
