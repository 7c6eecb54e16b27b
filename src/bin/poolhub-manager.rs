fn main() -> std::process::ExitCode {
    poolhub::run_manager()
}
